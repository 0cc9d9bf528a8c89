"""The loader behind both front ends: the only part that knows where a run stands."""
