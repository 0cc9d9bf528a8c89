"""What docs/gpu.md says of `Padded.lengths` under DistributedDataParallel, on real gloo ranks."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pack_padded_sequence

import batchline as bl
from batchline.torch import DataLoader
from tests.torch.ranks import Ranks
from tests.torch.simulated_cuda import needs_cuda

ranks = Ranks(__name__, 2)


class Sees(torch.nn.Linear):
    def forward(self, batch, *others):
        self.seen = batch, *others
        return self.weight.sum()


def padded(device):
    (batch,) = DataLoader(bl.Ragged([[1.0, 2.0], [3.0]]), 2, device=device)
    return batch


@ranks.several()
def test_lengths_move_only_with_device_ids_and_never_as_a_list(place):
    model, batch = DistributedDataParallel(Sees(1, 1)), padded("meta")
    with torch.no_grad():
        model(batch)
        assert model.module.seen[0].lengths.is_cpu

        # As device_ids=[0] would have it, which DDP refuses for a module on the CPU.
        model.device_type, model.device_ids = "meta", [0]
        model.use_side_stream_for_tensor_copies = False
        model(batch, batch.lengths.tolist())
    seen, lengths = model.module.seen
    assert type(seen) is bl.Padded and seen.lengths.is_meta
    assert pack_padded_sequence(seen.values, lengths, True).batch_sizes.tolist() == [2, 1]


@needs_cuda
def test_lengths_on_a_gpu_must_be_brought_back_for_packing():
    values, lengths, _ = padded("cuda")
    with pytest.raises(RuntimeError, match="CPU"):
        pack_padded_sequence(values, lengths.cuda(), True)
    assert pack_padded_sequence(values, lengths.cuda().cpu(), True).data.tolist() == [1, 3, 2]
