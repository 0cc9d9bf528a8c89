import runpy

import numpy as np
import pytest

from tests.helpers import ROOT

SCRIPT = str(ROOT / "examples/forecasting.py")


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", [SCRIPT, *map(str, arguments)])
        runpy.run_path(SCRIPT, run_name="__main__")
        return float(capsys.readouterr().out.split()[-1])

    return run


def write_hours(path, values):
    dates = np.datetime64("2016-07-01 00:00:00") + np.arange(len(values)) * 3600
    rows = (f"{date},{value:.4f},{-value:.4f}\n" for date, value in zip(dates, values, strict=True))
    path.write_text("date,load,OT\n" + "".join(rows))
    return path


def test_it_learns_a_wave_in_a_few_steps(run, tmp_path):
    write_hours(tmp_path / "ETTh1.csv", np.sin(np.arange(14_400) / 5))
    assert run("--data", tmp_path, "--epochs", 2, "--max-steps", 40) < 0.05


def test_the_parts_forecast_consecutive_hours(tmp_path):
    parts = runpy.run_path(SCRIPT)["load"](write_hours(tmp_path / "hours.csv", range(15_000)))
    known = np.arange(8640)
    ends = [(part[0][1][0, 0], part[-1][1][-1, 0]) for part in parts]
    hours = np.rint(np.array(ends) * known.std() + known.mean())
    assert hours.tolist() == [[96, 8639], [8640, 11519], [11520, 14399]]


def test_etth1(run, shared):
    assert run("--data", shared("data/etth1")) <= 0.33


def test_missing_data_says_where_to_get_it(run, tmp_path):
    with pytest.raises(SystemExit, match="zhouhaoyi/ETDataset"):
        run("--data", tmp_path)
