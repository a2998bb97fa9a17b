import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from edgevid.bundle import Output
from edgevid.export import import_checkpoint
from edgevid.importers.label_order import JESTER, SOMETHING
from edgevid.importers.labels import read_labels
from tests.importing.originals import NOUNS, VERBS, Original, config
from tests.support import assert_refused, json_lines, run_cli, run_cli_in_process

NAMES = ("wave", "Lift it, then drop it", "café", "2 fingers")
W, L, C, F = NAMES


def read(folder, text, count=4, name="labels.txt"):
    (file := folder / name).write_bytes(text.encode())
    (names,) = read_labels([file], [Output("action", ("",) * count)])
    return names


@pytest.mark.parametrize(
    "text",
    [
        f"{W}\n{L}\n{C}\n{F}",
        f"\ufeff{W} \r\n\r\n{L}\r\n{C}\r\n{F}\r\n\r\n",
        f'Label\n{W},\n"{L}",\n,\n{C},\n{F},\n',
        f"{W}\n{L}\ncafe\u0301\n2\xa0fingers",
        f"0;{W}\n1;{L}\n2;{C}\n3;{F}\n",
        f"2,{C}\n0,{W}\n3,{F}\n1,{L}\n",
        f'Classes of 2024\n\nid,name\n1,{W}\n2,"{L}"\n3, {C}\n4,{F}\n',
        f"0\t{W}\n1\t{L}\n2\t{C}\n3\t{F}\n",
        f"1 {W}\n2 {L}\n3 {C}\n4 {F}\n",
        f"{F},3\n{W},0\n{L},1\n{C},2\n",
        f"name;id\n{W};0\n{L};1\n{C};2\n{F};3\n",
        f'verb_id,class_key,verbs\n0,{W},"[a, b]"\n1,"{L}",[]\n2,{C},\n3,{F},[c]\n',
        json.dumps(NAMES),
        json.dumps({C: "2", W: "0", L: "1", F: "3"}),
        json.dumps({"1": L, "0": W, "2": C, "3": F}),
        json.dumps({"labels": NAMES}),
        json.dumps({"id2label": dict(enumerate(NAMES)), "model_type": "x"}),
        json.dumps([{"id": index, "name": name} for index, name in enumerate(NAMES)][::-1]),
    ],
)
def test_every_form_gives_the_same_names(text, tmp_path):
    assert read(tmp_path, text) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("1 finger", "2 fingers", "3 fingers"),
        ("0", "1", "2"),
        ("[something] falls", "other"),
        ("Moving, 2", "b", "c", "d"),
        ("Moving, 2", "b"),
        ("label", "stamp"),
    ],
)
def test_names_that_look_like_something_else_stay_names(names, tmp_path):
    assert read(tmp_path, "\n".join(names), len(names)) == names


@given(
    st.lists(
        st.from_regex(r"[a-z]( ?[a-z,;'\"]){0,6}[a-z]", fullmatch=True), min_size=2, unique=True
    ),
    st.sampled_from(",;\t"),
    st.integers(0, 1),
    st.randoms(),
)
def test_any_table_from_the_csv_module_reads_back(tmp_path_factory, names, separator, first, rng):
    rows = list(enumerate(names, first))
    rng.shuffle(rows)
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    assert read(tmp_path_factory.getbasetemp(), text.getvalue(), len(names)) == tuple(names)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\nb\nc", "has 3 labels, from 'a' to 'c', and the model has 4 classes"),
        ("a\nb\nc\nd\ne", "has 5 labels"),
        ("", "no names"),
        ("a\nb\na\nc", "'a' names 2 classes"),
        ("0,a\n1,b\n3,c\n4,d", "do not count up"),
        ("0,a\n1,b\nc\n3,d", "row 'c' is not an id and a name"),
        ("a\n1,b\n2,c\n3,d", "has 3 labels"),
        ('["a", "b", 3, "d"]', "class 2"),
        ('{"a": "b"}', "not a class's number"),
        ('["a", "b",', "Expecting value"),
    ],
)
def test_a_faulty_file_is_named_with_its_fault(text, words, tmp_path):
    with pytest.raises(edgevid.DataError, match=f"labels.txt.*{words}"):
        read(tmp_path, text)


@pytest.mark.slow
def test_the_command_names_verbs_and_nouns(path, clip):
    Original("epic", "single", 2).save(path)
    lists = {"noun": [f"n{i}" for i in range(NOUNS)], "verb": [f"v{i}" for i in range(VERBS)]}
    options = []
    for name, names in lists.items():
        (file := path.with_name(f"{name}.txt")).write_text("\n".join(names))
        options += ["--labels", file]
    assert_refused(
        run_cli_in_process("export", path, *options[:2]), "4 verbs and 6 nouns", "--labels"
    )
    result = run_cli_in_process("export", path, *options)
    assert "numbered" not in result.stderr
    (record,) = json_lines(run_cli("predict", path.with_suffix(".edgevid"), clip, "--json"))
    assert all(record["label"][name] in names for name, names in lists.items())

    (both := path.with_name("both.json")).write_text(json.dumps(lists))
    outputs = import_checkpoint(path, labels=both).spec.outputs
    assert {output.name: list(output.labels) for output in outputs} == lists


@pytest.mark.slow
def test_labels_rename_a_checkpoint_of_edgevids_own_but_never_swap_its_classes(models, tmp_path):
    def labelled(text):
        (file := tmp_path / "labels.txt").write_text(text)
        return import_checkpoint(models("avg").checkpoint, labels=file).spec.outputs[0].labels

    assert labelled("z\ny\nx") == ("z", "y", "x")
    assert labelled("Wave\nClap\nPoint") == ("Clap", "Point", "Wave")


def own_list(known):
    """A few of the dataset's names, among others that sort as the rest do."""
    ordered, last = [], "a"
    for rank in range(len(known.ranks)):
        last = known.marks.get(rank, last)
        ordered.append((last if rank in known.marks else f"{last} {rank:03}").capitalize())
    return [ordered[rank] for rank in known.ranks]


def test_the_known_orders_match_what_is_published_of_them():
    for known in (JESTER, SOMETHING):
        assert sorted(known.ranks) == list(range(len(known.ranks)))
    # Jester starts with Swiping Left, Right, Down and Up, and ends with Doing other things.
    assert [*JESTER.ranks[:4], JESTER.ranks[-1]] == [16, 17, 15, 18, 0]
    # mmaction2 swaps V1's 30 and 41 in a mirrored clip: pushing left to right, V2's 93, and back.
    assert (SOMETHING.ranks[30], SOMETHING.ranks[41]) == (93, 94)


@pytest.mark.parametrize(
    ("known", "family", "trained_on", "order", "wanted", "window"),
    [
        (JESTER, "trn", "", list, sorted, 3),
        (JESTER, "trn", "", sorted, sorted, 3),
        (JESTER, "mmaction2", "", list, list, 3),
        (JESTER, "mmaction2", "", sorted, list, 3),
        (JESTER, "trn", "", reversed, sorted, 3),
        (JESTER, "mmaction2", "", reversed, reversed, 3),
        (SOMETHING, "trn", "", list, sorted, 4),
        (SOMETHING, "mmaction2", "", list, list, 4),
        (SOMETHING, "mmaction2", "", sorted, sorted, 4),
        (SOMETHING, "mmaction2", "data/sthv1/train.txt", sorted, list, 4),
        (SOMETHING, "mmaction2", "data/sthv2/train.txt", list, sorted, 4),
    ],
)
def test_a_datasets_list_takes_the_familys_order(
    known, family, trained_on, order, wanted, window, path, said
):
    names = own_list(known)
    (file := path.with_name("labels.csv")).write_text("\n".join(order(names)))
    meta = {"cfg": config() + f"ann_file_train = {trained_on!r}"} if family == "mmaction2" else {}
    Original(family, "avg", classes=len(names)).save(path, meta=meta)
    spec = import_checkpoint(path, labels=file).spec
    assert (list(spec.outputs[0].labels), spec.window) == (list(wanted(names)), window)
    assert f"These are {known.name}'s labels" in said()
    assert f"assumed {window} s, the length of a {known.name} clip" in said()
    kept = import_checkpoint(path, labels=file, keep_label_order=True).spec
    assert list(kept.outputs[0].labels) == list(order(names))


def test_a_datasets_list_with_a_name_changed_is_refused(path):
    (file := path.with_name("labels.csv")).write_text(
        "\n".join(name.replace("Thumb", "Thumbs") for name in own_list(JESTER))
    )
    with pytest.raises(edgevid.UsageError, match=r"look like Jester's.*--keep-label-order"):
        import_checkpoint(Original(classes=27).save(path), labels=file)


def test_any_other_list_keeps_its_order(path, said):
    names = [f"My {name}" for name in own_list(JESTER)]
    (file := path.with_name("labels.csv")).write_text("\n".join(names))
    spec = import_checkpoint(Original(classes=27).save(path), labels=file).spec
    assert list(spec.outputs[0].labels) == names
    assert "category.txt" in said()
