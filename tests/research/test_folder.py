import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mpfl
from mpfl.cli.output import summarize_and_save
from mpfl.games import LoadedGame, Sheet, Summary
from mpfl.storage.folder import RECORD, Destination
from mpfl.storage.results import FILES
from tests.games.samples import result_at

RESULT = result_at([np.ones(1)], ["a"])


def save(folder, text, *names, output="result", inputs=()):
    with Destination(folder, output, inputs).saving() as draft:
        for name in names:
            (draft / name).write_text(text)


def content(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != RECORD}


def game_with(*tables):
    return LoadedGame(None, "A game", lambda _: Summary(sheets=[Sheet(name, name, ["x"], [[1]]) for name in tables]))


def test_a_run_leaves_nothing_of_an_earlier_one(tmp_path):
    (tmp_path / "notes.csv").write_text("mine")
    summarize_and_save(game_with("models", "scores"), RESULT, tmp_path)
    summarize_and_save(game_with("models"), RESULT, tmp_path)
    always = {*FILES, RECORD, "notes.csv"}
    assert {path.name for path in tmp_path.iterdir()} == always | {"models.csv", "summary.json", "report.html"}
    mpfl.save_result(RESULT, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == always


def test_a_file_that_the_user_changed_or_that_the_game_reads_stays(tmp_path):
    save(tmp_path, "old", "replaced", "stale", "edited", "read")
    (tmp_path / "edited").write_text("mine")
    save(tmp_path, "new", "replaced", inputs=[tmp_path / "read"])
    assert content(tmp_path) == {"replaced": "new", "edited": "mine", "read": "old"}


def test_a_users_file_is_never_replaced_and_the_result_is_still_saved(tmp_path):
    (tmp_path / "history.csv").write_text("mine")
    for _ in range(2):
        with pytest.raises(mpfl.InputError, match=r"Did not save history\.csv"):
            mpfl.save_result(RESULT, tmp_path)
    assert (tmp_path / "history.csv").read_text() == "mine"
    assert mpfl.load_result(tmp_path).rounds == 3


def test_a_summarys_table_never_replaces_one_of_the_results(tmp_path):
    with pytest.raises(mpfl.InputError, match="table 'history' needs another name"):
        summarize_and_save(game_with("history"), RESULT, tmp_path)
    assert (tmp_path / "history.csv").read_text().startswith("round,")


def test_a_crash_while_files_are_swapped_does_not_block_the_next_run(tmp_path, monkeypatch):
    save(tmp_path, "first", "a", "b")
    replace = Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda path, to: 1 / 0 if path.name == "b" else replace(path, to))
        with pytest.raises(ZeroDivisionError):
            save(tmp_path, "second", "a", "b")
    assert content(tmp_path) == {"a": "second", "b": "first"}
    save(tmp_path, "third", "c")
    assert content(tmp_path) == {"c": "third"}


def test_the_record_reaches_no_file_outside_its_folder(tmp_path):
    save(tmp_path, "mine", "a")
    (tmp_path / "out").mkdir()
    digests = json.loads((tmp_path / RECORD).read_text())["outputs"]["result"]["a"]
    (tmp_path / "out" / RECORD).write_text(json.dumps({"version": 1, "outputs": {"result": {"../a": digests}}}))
    save(tmp_path / "out", "new", "b")
    assert (tmp_path / "a").read_text() == "mine"


def test_one_output_neither_removes_nor_replaces_anothers_files(tmp_path):
    save(tmp_path, "solved", "a", "b")
    with pytest.raises(mpfl.InputError, match=r"Cannot save b in .*: b belongs to the saved result"):
        Destination(tmp_path, "comparison").prepare(["b", "c"])
    with pytest.raises(mpfl.InputError, match="Did not save b"):
        save(tmp_path, "compared", "b", "c", output="comparison")
    assert content(tmp_path) == {"a": "solved", "b": "solved", "c": "compared"}

    (tmp_path / "b").unlink()
    save(tmp_path, "solved", "b", output="comparison")  # the same name and content, but now the comparison's
    save(tmp_path, "again", "a")
    assert content(tmp_path) == {"a": "again", "b": "solved"}


def test_outputs_that_are_saved_at_once_are_all_on_record(tmp_path):
    for text in ("first", "second"):
        with ThreadPoolExecutor(6) as pool:
            for saved in [pool.submit(save, tmp_path, text, name, output=name) for name in "abcdef"]:
                saved.result()
    assert content(tmp_path) == dict.fromkeys("abcdef", "second")
