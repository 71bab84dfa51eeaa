import io
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgnstats.store.samples import read_sample

VALUES = [0.5, 12.25, 3.0, 1e-5, 1234.5]
CLEAN = "step,norm\n" + "".join(f"{i},{v}\n" for i, v in enumerate(VALUES))
ONE = "".join(f"{v}\n" for v in VALUES)
FORMS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "# " + CLEAN.replace(",", "   "),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": "step,norm\n"
    + "".join(f'{i},"{str(v).replace(".", ",")}"\n' for i, v in enumerate(VALUES)),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "title": "Run 7, final\nExported 2026-01-01\n\n" + CLEAN,
    "padded title": "Run 7,\n,\n" + CLEAN + ",\n",
    "empty rows": CLEAN.replace("\n", "\n\n"),
    "upper case, padded": CLEAN.upper().replace(",", " , "),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "missing values": CLEAN + "5,\n6,NA\n",
    "one a line": ONE,
    "one a line, with a header": "gradient norm\n" + ONE,
    "one a line, decimal commas": "norm\n" + ONE.replace(".", ","),
    "tensorboard": "Wall time,Step,Value\n"
    + "".join(f"17e8,{i},{v}\n" for i, v in enumerate(VALUES)),
    "wandb": '"Step","a - g","a - g__MIN","a - g__MAX"\n'
    + "".join(f'"{i}","{v}","0","9"\n' for i, v in enumerate(VALUES)),
    "pandas": pd.DataFrame({"global_step": range(5), "run": "a", "g": VALUES}).to_csv(),
    "pandas, unnamed": pd.Series(VALUES).to_csv(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="sample.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_sample(tmp_path / name, **options)[0]

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_values(read, form):
    assert read(FORMS[form]).tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step,loss,norm\n1,2,3\n", "--column: 'loss', 'norm'"),
        ("1,5\n2,25\n", "--decimal"),
        ('norm\n"1,234"\n"2,500"\n', "--decimal"),
        (CLEAN + "5,oops\n", "line 7 holds 'oops'"),
        (CLEAN + "5,0,25\n", "line 7 has 3 cells"),
        (CLEAN + "Total,1250.25\n", "line 7 is a summary"),
        ("", "empty"),
        ("norm\n", "no column of numbers"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_doubt_is_an_error_that_names_the_cause(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)


def test_options_settle_the_doubt(read):
    assert read("step,loss,Norm\n1,2,3\n", column="norm").tolist() == [3]
    assert read("1,5\n2,25\n", decimal=",").tolist() == [1.5, 2.25]
    assert read("1,5\n2,25\n", decimal=".", column="2").tolist() == [5, 25]


def test_logged_overflows_are_kept(read):
    np.testing.assert_array_equal(read("norm\n1.5\nNaN\ninf\n"), [1.5, np.nan, np.inf])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("something was unpickled",)


def saved(write, *arrays, **named):
    write(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def test_objects_are_refused(read):
    objects = np.array([Trap()])
    for name, content in [
        ("a.npy", saved(np.save, objects)),
        ("a.npz", saved(np.savez, x=objects)),
        ("a.pt", pickle.dumps(Trap())),
        ("b.npy", pickle.dumps(Trap())),
    ]:
        with pytest.raises(ValueError, match=r"(?i)pickle"):
            read(content, name)


def test_arrays(read):
    both = saved(np.savez, a=[1], b=VALUES)
    assert (
        read(saved(np.save, VALUES), "a.npy").tolist()
        == read(both, "a.npz", column="b").tolist()
        == VALUES
    )
    with pytest.raises(ValueError, match="'a', 'b'"):
        read(both, "a.npz")


@settings(max_examples=300)
@given(
    st.sampled_from(["csv", "npy", "npz"]),
    st.integers(0, 400),
    st.text('019,.;\t "\nae-#', max_size=12),
    st.integers(0, 400),
)
def test_damaged_files_give_values_or_a_plain_error(tmp_path_factory, suffix, cut, junk, resume):
    whole = {
        "csv": CLEAN.encode(),
        "npy": saved(np.save, VALUES),
        "npz": saved(np.savez_compressed, x=VALUES),
    }[suffix]
    path = tmp_path_factory.getbasetemp() / f"damaged.{suffix}"
    path.write_bytes(whole[: cut % len(whole)] + junk.encode() + whole[resume:])
    try:
        sample, _ = read_sample(path)
        runs = sample.values() if isinstance(sample, dict) else [sample]
        outcome = all(run.dtype.kind == "f" for run in runs)
    except ValueError as error:
        outcome = str(error).startswith(str(path))
    assert outcome


def test_a_bad_cell_in_the_first_row_is_not_taken_for_a_header(tmp_path):
    (tmp_path / "log.csv").write_text("step,time,value\n0,5.5,#DIV/0!\n" + "1,6.5,2.5\n" * 9)
    with pytest.raises(ValueError, match="line 2 holds"):
        read_sample(tmp_path / "log.csv")
