import fakes
import pandas as pd
import pytest

from robofeed.datamodules import create
from robofeed.episodes import DatasetError
from robofeed.storage.labels import Labels, as_id
from robofeed.storage.spreadsheets import edited_csv, read_csv, write_csv

CLEAN = 'id,success,score,note\n0,true,0.5,café\n1,false,1250,\n2,,-2,"a, b; c"\n'
EXPECTED = {
    "success": {"0": True, "1": False},
    "score": {"0": 0.5, "1": 1250.0, "2": -2.0},
    "note": {"0": "café", "2": "a, b; c"},
}


def read(path, content):
    (path := path / "labels.csv").write_bytes(
        content if type(content) is bytes else content.encode()
    )
    return Labels.read(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n,,,,,\n\n"),
        "Labels, by id; May\n\n" + CLEAN,
        "id\n" + CLEAN,
        CLEAN.replace("0.5", "50 %"),
        CLEAN.replace("-2", "\u22122").replace("a, b", "a,\u00a0b").replace("0.5", "\uff10.5"),
        CLEAN + "id,success,score,note\n",
        'sep=;\nID;Success;SCORE;Note \n0;TRUE;0,5;café\n1;FALSE;1.250;\n2;N/A;-2;"a, b; c"\n',
        'id;success;score;note\n0;WAHR;0.5;café\n1;FALSCH;1250\n2;;-2;"a, b; c"',
        "id\tsuccess\tscore\tnote\n0\tYes\t.5\tcafé\n1\tno\t1,250\t\n2\t\t-2.0\ta, b; c\n",
        'id, success, score, note\n0, True, 0.5, café\n1.0, False, 1.25e3,\n 2 , , -2, "a, b; c"\n',
        ',id,success,score,note\n0,0,true,0.5,café\n1,1,false,1 250,\n2,2,,-2,"a, b; c"\n',
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, content):
    assert read(tmp_path, content).columns == EXPECTED


def test_parquet_reads_the_same(tmp_path):
    frame = pd.DataFrame(EXPECTED).rename(columns=str.upper).assign(ID=[0.0, 1.0, 2.0])
    frame.to_parquet(path := tmp_path / "labels.PARQUET")
    assert Labels.read(path).columns == EXPECTED


def test_codes_stay_text_and_whole_numbers_whole(tmp_path):
    columns = read(tmp_path, "id,code,take,version\n007,007,1,1.2.3\nb\\c,12,2,1.2\n").columns
    assert columns["code"] == {"007": "007", "b/c": "12"}
    assert [repr(value) for value in columns["take"].values()] == ["1", "2"]
    assert columns["version"]["b/c"] == "1.2"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "a column 'id' within 100 rows"),
        ("episode,keep\n0,1\n", "a column 'id'.*found 'episode,keep'"),
        ("id,keep\n0,1\n1,1\n0,0\n", "each once, found '0' repeated"),
        ("id,keep,Keep\n0,1,1\n", "'keep' twice"),
        ("id,keep\n0,1\n\n,1\n", "row 4: expected a value for 'id'"),
        ("id,note\n0,slow, but fine\n", "row 2.*'but fine' in column 3"),
        ("id,weight\n0,2\n1,0,5\n", "row 3.*'5' in column 3"),
        ("id;weight\n0;2\n1;1.234\n", "row 3, 'weight'.*decimals or thousands"),
        ('id,weight\n0,"1,234"\n', "row 2, 'weight'.*decimals or thousands"),
        ("id;weight\n0;0,5\n1;0.25\n", "decimal points or commas, found both"),
        ('id,note\n0,"open\n1,b\n', "unexpected end of data"),
        ("id,note\n0,café\n".encode("cp1252"), "Save it as 'CSV UTF-8'"),
    ],
)
def test_a_file_that_could_be_misread_names_the_cause(tmp_path, content, message):
    with pytest.raises(DatasetError, match=f"labels.csv: .*{message}"):
        read(tmp_path, content)


def test_unknown_ids_are_named_and_those_left_out_are_not_unknown(tmp_path):
    root = fakes.write_aloha(tmp_path / "data", fakes.episodes([2, 3]))
    fakes.write_aloha_file(root / "mirror_episode_0.hdf5", fakes.episodes([2])[0])
    text = "id,keep\nepisode_0.hdf5,1\nepisode_1.hdf5,0\nmirror_episode_0.hdf5,1\n"
    options = {"exclude": "episode_1.hdf5", "skip_mirrored_data": True, "val_fraction": 0}
    options["labels"] = read(tmp_path, text).path
    assert create("aloha", root=root, **options).table.keep.tolist() == [1]
    read(tmp_path, text + "episode_1,0\n")
    with pytest.raises(DatasetError, match="unknown ones: 'episode_1'.*mean 'episode_1.hdf5'"):
        create("aloha", root=root, **options).setup("fit")


def test_text_that_looks_like_a_formula_stays_text_and_comes_back(tmp_path):
    texts = ["=1+1", "+a", "-b", "@c", "'=d", "it's"]
    columns = {"id": texts, "=note": texts, "score": [-1.5] * 6}
    write_csv(path := tmp_path / "out.csv", columns)
    lines = path.read_text("utf-8-sig").splitlines()
    assert lines[:3] == ["id,'=note,score", "'=1+1,'=1+1,-1.5", "'+a,'+a,-1.5"]
    assert not [line for line in lines if line[0] in "=+-@"]
    assert read_csv(path, "id") == columns


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,Left\n1,left.\n", "'Left', 'left.' count as different"),
        *(
            (f'0,2026-01-02\n1,"{day}"\n', f"dates such as '{day}' stay text")
            for day in (
                "01/02/2026",
                "1/31/26",
                "2026/1/31",
                "2026-1-31",
                "31-Jan-26",
                "Jan 3, 2026",
            )
        ),
        ("0,5\n1,tbd\n", "because of 'tbd'"),
    ],
)
def test_text_that_may_not_compare_as_it_was_meant_gives_a_warning(tmp_path, rows, message):
    with pytest.warns(UserWarning, match=message):
        read(tmp_path, "id,value\n" + rows)


def test_days_and_durations_in_parquet_compare_as_expected(tmp_path):
    times = {"day": pd.to_datetime(["2026-01-02"]), "took": pd.to_timedelta(["90s"])}
    pd.DataFrame({"id": [0], **times}).to_parquet(path := tmp_path / "labels.parquet")
    assert Labels.read(path).columns == {"day": {"0": "2026-01-02"}, "took": {"0": 90.0}}


def test_a_note_stays_text_and_has_no_say_in_the_decimal_mark(tmp_path):
    labels = read(tmp_path, 'id,weight,note\n0,1.250,"0,5"\n1,2,yes\n2,,7\n')
    assert labels.columns["note"] == {"0": "0,5", "1": "yes", "2": "7"}
    assert labels.columns["weight"] == {"0": 1.25, "1": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_an_edit_leaves_all_else_in_a_file_as_it_was(tmp_path, encoding, end):
    def encoded(*lines):
        return "".join(line + end for line in lines).encode(encoding)

    content = encoded("May", "", "ID;Mass;Note;", '1.0;0,50;"a;b";', "2;N/A", "id;mass;note")
    for cells in ({"id": "1", "keep": "true", "note": None}, {"id": "=3", "note": "@é"}):
        content = edited_csv(tmp_path, content, "id", cells, as_id)
    rows = ['1.0;0,50;"a;b";true', "2;N/A;;", "id;mass;note;keep", "'=3;;'@é;"]
    assert content == encoded("May", "", "ID;Mass;Note;keep", *rows)


def test_a_failed_lookup_is_no_value(tmp_path):
    columns = read(tmp_path, "id,place,note\n0,north,#N/A\n1,#N/A,\n").columns
    assert columns == {"place": {"0": "north"}, "note": {"0": "#N/A"}}


def test_a_quote_in_the_title_does_no_harm_and_one_in_a_row_is_named(tmp_path):
    text = '"Pick" labels\nid,note\n0,fine\n'
    assert read(tmp_path, text).columns == {"note": {"0": "fine"}}
    with pytest.raises(DatasetError, match="row 4: expected quotes only around a whole cell"):
        read(tmp_path, text + '1,"good" grasp\n')


def test_rows_that_ditto_marks_have_swallowed_are_named(tmp_path):
    labels = read(tmp_path, 'id,keep,note\na,false,drops\nb,false,"\nc,false,"\n')
    with pytest.warns(UserWarning, match="look like the rows of 'c'. Is there a stray quote"):
        labels.check_ids(["a", "b", "c"], list)


@pytest.mark.filterwarnings("error")
def test_versions_and_names_are_no_dates(tmp_path):
    labels = read(tmp_path, "id,firmware,rig\n0,2024.1.2,10-arm-01\n")
    assert labels.columns == {"firmware": {"0": "2024.1.2"}, "rig": {"0": "10-arm-01"}}
