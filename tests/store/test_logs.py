import gzip
import json
import os
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from sgnstats.store.logs import text
from sgnstats.store.samples import read_sample

NORMS = [0.5, 12.25, 3.0, 0.125, 7.5, 1.75, 0.25, 4.5, 2.125, 9.0, 0.75, 6.5]
OTHER = [norm + 100 for norm in NORMS]
LOSSES = [2.9 - 0.17 * i for i in range(len(NORMS))]
STEPS = list(range(len(NORMS)))


def lines(template, header="", norms=NORMS):
    """A line for each step i, with its norm g, loss l, time t, and another run's norm h."""
    rows = (
        template.format(i=i, g=g, h=g + 100, l=LOSSES[i], t=1_700_000_000_000 + 900 * i)
        for i, g in enumerate(norms)
    )
    return "".join(f"{line}\n" for line in (header, *rows) if line)


RECORDS = [{"step": i, "loss": LOSSES[i], "grad_norm": NORMS[i]} for i in STEPS]
STATE = json.dumps({"global_step": 12, "log_history": [*RECORDS, {"eval_loss": 2.0}]}, indent=2)
LOGS = {
    "trainer_state.json": STATE,
    "records.json": json.dumps(RECORDS),
    "wrapped_records.json": json.dumps({"config": {"lr": 0.1}, "history": RECORDS}),
    "lists.json": json.dumps({"name": "a", "val": [1.5], "losses": LOSSES, "grad_norms": NORMS}),
    "pandas.json": pd.DataFrame(RECORDS).to_json(),
    "tensorboard.json": json.dumps([[1.7e9 + i, i, g] for i, g in enumerate(NORMS)]),
    "lines.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "nested_and_sparse.log": lines(
        '{{"step": {i}, "eval": {{"loss": {l}}}}}\n{{"step": {i}, "train": {{"gradNorm": {g}}}}}'
    ),
    "tensor.jsonl": lines('{{"loss": {l}, "grad_norm": "tensor({g})"}}'),
    "mlflow_metric": lines("{t} {g} {i}"),
    "mlflow_long.csv": lines(
        "a,0f,loss,{i},{t},{l}\na,0f,grad_norm,{i},{t},{g}",
        "Run,Run ID,metric,step,timestamp,value",
    ),
    "long.txt": lines("loss {i} {l}\ngrad_norm {i} {g}", "metric step value"),
    "lightning.csv": lines("0,{g},{i},{l}", "epoch,grad_norm_step,step,train_loss"),
    "lightning_epoch.csv": lines("{g},,{i}\n,{h},{i}", "grad_norm_step,grad_norm_epoch,step"),
    "lightning_layers.csv": lines(
        "{h},{h},{g},{i}", "grad_2.0_norm/fc.weight,grad_2.0_norm/fc.bias,grad_2.0_norm_total,step"
    ),
    "settings.csv": lines("1.0,{h},{g},{l}", "max_grad_norm,param_norm,train/grad_norm,loss"),
    "tensors.csv": lines("{i},{l},tensor({g})", "step,loss,grad_norm"),
    "devices.csv": lines("{i},tensor({g}, device='cuda:0', grad_fn=<NormBackward0>)", "step,g"),
    "quoted.csv": lines('{i},"tensor([{g}], dtype=torch.float16)"', "step,g"),
    "equals.log": lines("iter {i} grad_norm={g}"),
    "bars.log": lines("step {i} | loss: {l} | param norm: {h} | grad norm: {g}."),
    "spaces.log": lines("step {i} loss {l} gnorm {g}"),
    "commas.log": lines("2026-01-01 10:00:00,123 INFO Step [{i}/12], Loss: {l}, Grad Norm: {g}"),
    "colours.log": lines("it {i} \x1b[32mgrad_norm\x1b[0m=tensor({g}, device='cuda:0')"),
    "unnamed.log": lines("step={i} g={g}"),
    "trainer.log": lines(
        " 8%|#   | {i}/12 [00:01<00:09, 1.2it/s]\r{{'loss': {l}, 'grad_norm': '{g}', 'epoch': 0.5}}"
    ),
    "chatter.log": "Loading shard\n" * 300
    + lines("step {i}: grad_norm: {g}\nSaving model {i}", "grad_norm: 1.0")
    + "Evaluating\n" * 300,
    "tqdm.log": lines(
        "{i}/12 [00:01<00:09, 1.2it/s, gnorm={g}]\r{i}/12 [00:01<00:08, 1.3it/s, gnorm={g}]"
    ),
    "json_among_text.log": lines('{{"step": {i}, "grad_norm": {g}}}\nSaved') + '{"done": 1}',
    "clipping.log": lines("grad norm before clipping: {g}, grad norm after clipping: 1.0"),
    "long_by_content.csv": lines("{i},loss,{l}\n{i},grad_norm,{g}", "step,quantity,val"),
    "long_without_a_value_column.csv": lines("{i},loss,{l}\n{i},grad_norm,{g}", "step,what,y"),
    "megatron.log": lines(
        " iteration {i}/ 12 | elapsed time per iteration (ms): {h} | lm loss: {l} | grad norm: {g} |"
    ),
    "fairseq.log": lines("INFO | train_inner | epoch 001: {i} / 12 num_updates={i}, gnorm={g}")
    + "INFO | train | epoch 001 | num_updates 12 | gnorm 4.0\n",
    "fairseq_json.log": lines('INFO | train_inner | {{"num_updates": "{i}", "gnorm": "{g}"}}')
    + 'INFO | train | {"epoch": 1, "train_gnorm": "4.0"}\n',
    "formulas_below.csv": lines("{i},{g}", "step,grad_norm") + "Max,12.25\n,4.02\n",
    "spaces_in_names.txt": lines("{i} {g} {l}", "global step grad_norm loss"),
    "sorted_keys.json": json.dumps({"g": {str(i): NORMS[i] for i in STEPS}}, sort_keys=True),
    "newest_first.csv": pd.DataFrame(RECORDS[::-1]).to_csv(),
    "newest_first_by_date.csv": pd.DataFrame(
        {"date": pd.date_range("2026-01-01", periods=12), "g": NORMS}
    )[::-1].to_csv(index=False),
    "sorted_by_value.csv": pd.DataFrame(RECORDS).sort_values("grad_norm").to_csv(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return listed(tmp_path / name, **options)

    return read


def listed(path, **options):
    sample, notes = read_sample(path, **options)
    if isinstance(sample, dict):
        return {name: run.tolist() for name, run in sample.items()}, " ".join(notes)
    return sample.tolist(), " ".join(notes)


@pytest.mark.parametrize("name", LOGS)
def test_the_gradient_norm_is_found_and_named(read, name):
    values, notes = read(LOGS[name], name)
    assert values == NORMS
    assert notes.startswith("The values are those of")
    assert read(gzip.compress(LOGS[name].encode()), f"{name}.gz") == (values, notes)


@pytest.mark.parametrize(
    "content",
    [json.dumps(NORMS), lines("np.float32({g})"), pd.Series(NORMS).to_csv(index=False)],
    ids=["list", "numpy", "series"],
)
def test_bare_values_have_no_column_to_name(read, content):
    values, notes = read(content, "log.json" if content.startswith("[") else "log.txt")
    assert values == NORMS
    assert "The values are those of" not in notes


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (lines("{i},{l}", "step,loss"), "loss"),
        (lines("0,{l},{i}", "epoch,lr-AdamW,step"), "lr-AdamW"),
        (lines("{i},{l}", "step,clipped_grad_norm"), "clipped_grad_norm"),
        (lines("{i},{l},{l}", "Step,a - train/loss,a - train/loss__MIN"), "a - train/loss"),
        (lines("loss,{i},{l}", "key,step,value"), "loss"),
        (lines("iter {i}: loss {l}"), "loss"),
    ],
    ids=range(6),
)
def test_another_quantity_is_analysed_only_on_request(read, content, name):
    with pytest.raises(ValueError, match=f"no gradient norm is found, only '{name}'"):
        read(content)
    assert read(content, column=name)[0] == LOSSES


def test_a_measurement_of_unknown_name_is_read_with_a_note(read):
    values, notes = read(lines("{i},lr=0.1,{g}", "step,setting,g"))
    assert values == NORMS
    assert "No column is named as a gradient norm" in notes


def test_values_that_each_process_prints_are_pointed_out(read):
    assert "equal the one before" in read(lines("[rank0] gnorm={g}\n[rank1] gnorm={g}"))[1]


def test_cells_are_rounded_correctly(read, rng):
    doubles = rng.lognormal(sigma=30, size=500)
    halfway = "1.00000000000000011102230246251565404236316680908203125"
    cells = [*map(repr, doubles.tolist()), halfway, halfway + "1"]
    expected = [*doubles, 1.0, np.nextafter(1, 2)]
    assert read("g\n" + "\n".join(cells))[0] == expected
    assert read("g\n" + "\n".join(cells).replace(".", ","))[0] == expected


def test_ragged_rows_keep_their_places(read):
    log = 'step,g,note\n0,0.5\n1,1.5,"a, b",,\n2,2.5,5" disk\n3,3.5,\n4\n5, "5.5",\n6,6.5,\n'
    assert read(log)[0] == [0.5, 1.5, 2.5, 3.5, 5.5, 6.5]


@pytest.mark.parametrize(
    ("content", "question"),
    [
        (lines("{i},{l},{g}", "step,loss,grad_norm_scale"), "'loss', 'grad_norm_scale'"),
        (lines("{i} {g} {l}", "my step grad_norm loss"), "'1', '2', '3'"),
        (lines("{i},loss,{l}\n{i},gn,{g}", "step,metric,y"), "'loss', 'gn'"),
        (lines("{i},{l},{g}", "step,loss,norm_step"), "'loss', 'norm_step'"),
        (lines("{i},{l},[{g}]", "step,loss,g"), "'loss', 'g'"),
        (lines("{i},{l},{g} units", "step,loss,g"), "'loss', 'g'"),
        (lines("{g},{l}", "batch,loss"), "'batch', 'loss'"),
        (lines("{l},{g}", "loss,max_grad_norm"), "'loss', 'max_grad_norm'"),
        (lines("{l},{g}", "loss,weight_norm"), "'loss', 'weight_norm'"),
        (lines("{g},{h}", "actor/grad_norm,critic/grad_norm"), "'actor/grad_norm', 'critic"),
        (lines("{g},{h}", "grad_norm/fc.weight,grad_norm/embedding"), "'grad_norm/fc.weight'"),
        (lines("{i},{l},", "step,loss,grad_norm"), "no value in column 'grad_norm'"),
        (lines("iter {i} loss={l} |g|={g}"), "'loss', 'unnamed number'"),
        (
            lines("acc,{i},{g}\nloss,{i},{l}", "key,step,value"),
            "metric with --column: 'acc', 'loss'",
        ),
        (lines("step {i}: actor grad norm {g}\nstep {i}: critic grad norm {h}"), "'critic grad"),
        (lines("A grad_norm={g} B grad_norm={h}"), "'grad_norm #1', 'grad_norm #2'"),
        (json.dumps({"loss": LOSSES, "g": [1.5, 2.5]}), "'loss', 'g'"),
    ],
)
def test_no_column_is_chosen_by_elimination(read, content, question):
    with pytest.raises(ValueError, match=question):
        read(content)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", LOGS["lines.jsonl"] + '\n{"step": 1', "line 14 is not valid JSON"),
        ("a.jsonl", LOGS["lines.jsonl"] + '{"grad_norm": true}', "line 13 holds 'True'"),
        ("a.json", STATE[:100], "line 7 is not valid JSON"),
        ("a.json", "{}", "no column of numbers"),
        ("a.log", LOGS["equals.log"] + "iter 12 grad_norm=oops", "line 13 holds 'oops'"),
        ("a.csv", "step,g\n" + "1,2.5\n" * 30_000 + "2,oops\n", "line 30002 holds 'oops'"),
        ("a.csv", lines("{i},{g}", "step,g") + '12,"3\n13,4\n', "line 14 has a quote"),
        ("a.csv", "run,step,g\na,0,#DIV/0!\n" + "a,1,2.5\n" * 9, "line 2 holds '#DIV/0!'"),
        ("a.csv.gz", gzip.compress(b"1.5\n" * 99)[:-9], "cannot be unpacked"),
        ("a.parquet", "1.5\n" * 9, "Parquet"),
        ("events.out.tfevents.1.host", "1.5\n" * 9, "no scalar"),
        (
            "a.txt",
            lines("{i} {l} {g} {h}", "step loss gnorm x") + "12  1.5 9.5",
            "line 14 has 3 of",
        ),
        ("a.csv", "step,g\n" + "1,2.5\n" * 60_000 + "2,3,4\n", "line 60002 has 3 cells"),
        (
            "a.csv",
            lines("{i},0,{g},{l}", "step,lr,gnorm,l") + "step,lr,l,gnorm",
            "line 14 holds 'l'",
        ),
        ("a.csv", 'run,step,g\n"a\nb",0,1.5\n' + "a,1,2.5\n" * 9, "line 2 has a quote"),
    ],
    ids=range(15),
)
def test_errors_name_the_file_the_line_and_the_cause(read, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(content, name)


@pytest.mark.parametrize("name", ["mlflow_long.csv", "bars.log", "trainer_state.json"])
def test_another_column_can_be_named(read, name):
    assert read(LOGS[name], name, column="loss")[0] == LOSSES


def test_a_norm_printed_under_another_name_is_mentioned(read):
    values, notes = read(LOGS["equals.log"] + "iter 12 skipped grad_norm=inf")
    assert values == NORMS
    assert "'skipped grad_norm'" in notes


def test_an_overflow_printed_without_its_step_is_kept(read):
    assert read(LOGS["equals.log"] + "Overflow! grad_norm=inf")[0] == [*NORMS, np.inf]


def test_naming_the_value_column_pools_no_metrics(read):
    assert read(LOGS["mlflow_long.csv"], column="value")[0] == NORMS


def test_a_leading_zero_among_whole_numbers_is_kept_with_a_note(read):
    values, notes = read("0\n3\n1\n")
    assert values == [0, 3, 1]
    assert "pandas" in notes


def test_overflows_are_kept_and_absent_cells_counted(read, tmp_path):
    logged = [1.5, float("nan"), None, float("inf"), None]
    pq.write_table(pa.table({"loss": [1.0] * 5, "grad_norm": logged}), tmp_path / "log.parquet")
    records = "\n".join(json.dumps({"loss": 1.0, "grad_norm": value}) for value in logged)
    printed = "\n".join(f"loss=1.0 grad_norm={value}" for value in logged)
    for values, notes in listed(tmp_path / "log.parquet"), read(records), read(printed):
        np.testing.assert_array_equal(values, [1.5, np.nan, np.inf])
        assert "2 rows have no value" in notes


def test_parquet_from_pandas(tmp_path):
    pd.DataFrame({"step": STEPS, "g": NORMS}, index=np.array(STEPS) ** 2).to_parquet(
        tmp_path / "log.parquet"
    )
    assert listed(tmp_path / "log.parquet")[0] == NORMS


def test_a_checkpoint_folder(tmp_path):
    with pytest.raises(ValueError, match="no event files"):
        read_sample(tmp_path)
    (tmp_path / "trainer_state.json").write_text(STATE)
    assert listed(tmp_path)[0] == NORMS


def write_events(folder, norms, *, first_step=0, as_tensors=False):
    folder.mkdir(exist_ok=True)
    path = folder / f"events.out.tfevents.{1_700_000_000 + first_step}.host"
    with path.open("wb") as file:
        for step, norm in enumerate(norms, first_step):
            logged = {"tensor": make_tensor_proto(norm)} if as_tensors else {"simple_value": norm}
            entries = [Summary.Value(tag="train/grad_norm", **logged)]
            if step == 0:
                entries.append(Summary.Value(tag="train/loss", simple_value=2.5))
                entries.append(Summary.Value(tag="config", tensor=make_tensor_proto("text")))
            event = Event(step=step, summary=Summary(value=entries))
            RecordWriter(file).write(event.SerializeToString())
    return path


def test_an_event_file_gives_every_scalar(tmp_path):
    norms = NORMS * 850  # tensorboard's accumulator keeps 10,000
    assert listed(write_events(tmp_path, norms))[0] == norms


def test_event_folders_are_runs_and_their_files_are_resumes(tmp_path):
    write_events(tmp_path / "a", [*NORMS[:8], 99.0])
    write_events(tmp_path / "a", NORMS[8:], first_step=8)
    write_events(tmp_path / "b", OTHER, as_tensors=True)
    assert listed(tmp_path)[0] == {"a": NORMS, "b": OTHER}


def test_a_cut_event_file_is_read_up_to_the_cut_with_a_note(tmp_path):
    path = write_events(tmp_path, NORMS)
    path.write_bytes(path.read_bytes()[:-5])
    values, notes = listed(path)
    assert values == NORMS[:-1]
    assert "damaged or unfinished" in notes


def test_arrays_with_steps_are_logs_and_others_are_vectors(tmp_path, rng):
    path = tmp_path / "log.npy"
    named = np.rec.fromarrays([LOSSES, NORMS], names=["loss", "grad_norm"])
    for array in np.c_[STEPS, NORMS], np.array([STEPS, NORMS]), named:
        np.save(path, array)
        assert listed(path)[0] == NORMS
    np.save(path, np.c_[STEPS, LOSSES, NORMS])
    with pytest.raises(ValueError, match="'2', '3'"):
        read_sample(path)
    assert listed(path, column="3")[0] == NORMS
    for vectors in rng.normal(size=(200, 2)), rng.integers(-9, 9, size=(200, 2)):
        np.save(path, vectors)
        assert listed(path) == (vectors.tolist(), "")
    np.savez(tmp_path / "log.npz", step=STEPS * 2, loss=LOSSES * 2, grad_norm=NORMS + OTHER)
    assert listed(tmp_path / "log.npz")[0] == {"1": NORMS, "2": OTHER}


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (lines("a,{i},{g}", "run_id,_step,g") + lines("b,{i},{h}"), "ab"),
        (lines("3,{i},{g}\n5,{i},{h}", "seed,step,g"), "35"),
        (lines("a,{g}\nb,{h}", "run,g"), "ab"),
        (lines("{i},{g}", "step,g") + lines("{i},{h}", "step,g"), "12"),
        (lines("{i},{g}\n{i},{h}", "step,g"), "12"),
        (lines("{i},{g}", "epoch,g") + lines("{i},{h}"), "12"),
        (lines("iter {i} grad_norm={g}") + lines("iter {i} grad_norm={h}"), "12"),
        (lines("{i},{g},0,{h},0", "Step,a - gnorm,a - gnorm__MIN,b - gnorm,b - gnorm__MIN"), "ab"),
        (
            lines(
                "a,0f,gnorm,{i},{g}\na,0f,loss,{i},{l}\nb,1e,gnorm,{i},{h}",
                "Run,Run ID,key,step,value",
            ),
            "ab",
        ),
    ],
    ids=range(9),
)
def test_runs_are_kept_apart(read, content, names):
    runs, notes = read(content)
    assert runs == dict(zip(names, (NORMS, OTHER), strict=True))
    assert "2 runs" in notes
    assert read(content, run=names[1])[0] == OTHER


def test_stacked_runs_that_are_newest_first(read):
    frame = pd.DataFrame({"step": STEPS * 2, "g": NORMS + OTHER})
    assert read(frame[::-1].to_csv(index=False))[0] == {"1": NORMS, "2": OTHER}


def test_a_resumed_run_keeps_the_last_value_of_a_step(read):
    frame = pd.DataFrame({"step": STEPS[:9] + STEPS[6:], "g": NORMS[:6] + OTHER[:3] + NORMS[6:]})
    values, notes = read(frame.to_csv(index=False))
    assert values == NORMS
    assert "3 of the 15 rows" in notes


@pytest.mark.parametrize(
    "columns",
    [
        {"epoch": np.repeat([0, 1, 2], 4), "step": [0, 1, 2, 3] * 3},
        {"global_step": STEPS, "step": [0, 1, 2, 3] * 3},
        {"batch": [0, 1, 2, 3] * 3},
        {"epoch_idx": np.repeat([0, 1, 2], 4), "step": [0, 1, 2, 3] * 3},
        {"_step": STEPS, "trainer/global_step": np.repeat(range(6), 2)},
        {"step": np.repeat(range(6), 2), "micro_step": [0, 1] * 6},
        {"step": np.repeat(range(6), 2), "draw": [0, 1] * 6},
        {"id": [7, 3, 9, 1, 12, 5, 4, 8, 2, 6, 11, 10]},
    ],
)
def test_counters_within_a_run_start_no_new_one(read, columns):
    assert read(pd.DataFrame({**columns, "g": NORMS}).to_csv(index=False))[0] == NORMS


def test_an_epoch_printed_above_its_steps_starts_no_new_run(read):
    log = lines("step {i} grad_norm={g}", "Epoch 1/2") + lines(
        "step {i} grad_norm={h}", "Epoch 2/2"
    )
    assert read(log)[0] == NORMS + OTHER


def test_a_run_cannot_be_picked_where_there_is_one(read):
    with pytest.raises(ValueError, match="Leave out --run"):
        read(LOGS["lightning.csv"], run="a")


def test_the_size_limit_holds_for_what_a_gz_unpacks_to(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    assert len(read(gzip.compress(b"1.5\n" * 250), "log.gz")[0]) == 250
    with pytest.raises(ValueError, match="past the limit"):
        read(gzip.compress(b"1.5\n" * 251), "log.gz")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[LOGS["lightning.csv"]], daemon=True).start()
    assert listed(pipe)[0] == NORMS


def test_memory_does_not_grow_with_the_columns_that_are_not_read(tmp_path):
    path = tmp_path / "wide.csv"
    row = "1.25" + ",0.12345678901234567" * 50 + "\n"
    path.write_text("grad_norm" + ",other" * 50 + "\n" + row * 10_000)
    tracemalloc.start()
    values, _ = read_sample(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(values) == 10_000
    assert peak < path.stat().st_size / 2
