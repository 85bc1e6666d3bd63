"""A site's own names, spellings and units."""

import tomllib

import numpy as np
import pytest
from PIL import Image
from tabular import NAN, TASK, as_numbers, read, saved

from fedekd_app.config.loading import validate
from fedekd_app.config.site import Site
from fedekd_app.data.sources import read_table
from fedekd_app.errors import DataError, SettingsError
from fedekd_app.tasks.classification import Classification
from fedekd_app.tasks.regression import Regression

ITALIAN = ["eta;sesso;glicemia;morto", "61;Male;90,0;1", "40;female;>600;0", "55;Male;999;0"]
KEYS = tomllib.loads("""
rename = { eta = "age", sesso = "sex", glicemia = "glucose", morto = "dead" }
values.sex = { Male = "M", Female = "F" }
values.dead = { 0 = "no", 1 = "yes" }
values.glucose = { ">600" = 700.125 }
missing.glucose = [999]
units.glucose = 0.0555
""")
GLUCOSE = TASK.model_copy(update={"numeric": ("age", "glucose")})
INPUTS = [[61, 4.995, 1], [40, 38.8569375, 0], [55, NAN, 1]]


def test_a_site_maps_its_names_spellings_and_units(tmp_path):
    found = read(saved(tmp_path, ITALIAN), GLUCOSE, **KEYS)
    np.testing.assert_allclose(found.inputs, INPUTS)
    assert (found.targets, found.warnings) == ([1, 0, 0], "")


def test_stored_keys_read_a_new_file_that_has_no_outcome(tmp_path):
    stored = validate(Site, validate(Site, KEYS).model_dump(mode="json"))
    path = saved(tmp_path, [line.rpartition(";")[0] for line in ITALIAN])
    np.testing.assert_allclose(read_table(path, GLUCOSE, stored)[1], INPUTS)


def test_keys_may_go_by_the_sites_own_name_for_a_column(tmp_path):
    own = KEYS | {"units": {"glicemia": 0.0555}, "missing": {"glicemia": 999}}
    np.testing.assert_allclose(read(saved(tmp_path, ITALIAN), GLUCOSE, **own).inputs, INPUTS)


def test_the_keys_of_release_0_2_mean_the_same(tmp_path):
    old = {"columns": {"eta": "age", "morto": "dead"}, "labels": {"0": "no", "1": "yes"}}
    assert read(saved(tmp_path, ["eta,sex,morto", "61,M,1", "40,F,0"]), **old).targets == [1, 0]
    assert validate(Site, old | {"rename": {"sesso": "sex"}}).rename == old["columns"] | {"sesso": "sex"}


def test_names_and_values_can_be_swapped_and_are_mapped_once(tmp_path):
    swaps = {"rename": {"age": "sex", "sex": "age"}, "values": {"dead": {"no": "yes", "yes": "no"}}}
    found = read(saved(tmp_path, ["sex,age,dead", "61,M,yes", "40,F,no"]), **swaps)
    assert (found.inputs.tolist(), found.targets) == ([[61, 1], [40, 0]], [0, 1])


def test_values_name_class_folders_too(tmp_path):
    for shade, name in enumerate(["sano", "malato"]):
        (tmp_path / name).mkdir()
        Image.new("L", (8, 8), 100 + shade).save(tmp_path / name / "a.png")
    task = Classification(classes=("well", "ill"), image=(1, 8, 8))
    assert read(tmp_path, task, values={"label": {"sano": "well", "malato": "ill"}}).targets == [1, 0]
    with pytest.raises(DataError, match=r"values\.outcome cannot apply: class folders' names go in values\.label"):
        read(tmp_path, task, values={"outcome": {"sano": "well"}})


def test_a_regression_target_has_units_and_values(tmp_path):
    task = Regression(target="stay", numeric=("age",))
    path = saved(tmp_path, ["age,stay", "61,48", "40,same day"])
    assert read(path, task, units={"stay": {"divide": 24}}, values={"stay": {"same day": 6}}).targets == [2, 0.25]


@pytest.mark.parametrize(
    ("cells", "units", "numbers"),
    [
        (["98.6", "212", ""], {"subtract": 32, "divide": 1.8}, [37, 100, NAN]),
        (["37", "100"], {"multiply": 1.8, "add": 32}, [98.6, 212]),
        (["98.6", "36.5"], {"above": 50, "subtract": 32, "divide": 1.8}, [37, 36.5]),
        (["1.8", "175", "1650"], [{"below": 3, "multiply": 100}, {"above": 300, "divide": 10}], [180, 175, 165]),
        (["1.5", "50"], [{"below": 3, "multiply": 100}, {"below": 200, "multiply": 2}], [150, 100]),
        (["70 kg", "100LB", "80"], [{"unit": "kg"}, {"unit": "lb", "multiply": 0.4536}], [70, 45.36, 80]),
        (["45%", "<5 %"], {"unit": "%", "divide": 100}, [0.45, 0.05]),
    ],
)
def test_units_with_an_offset_or_for_some_rows(cells, units, numbers, tmp_path):
    np.testing.assert_allclose(as_numbers(tmp_path, cells, units={"x": units}).numbers, numbers)


def test_a_rows_unit_may_stand_in_another_column(tmp_path):
    path = saved(tmp_path, ["age,in,sex,dead", "18,months,F,no", "4,Years,M,yes", ",,M,no"])
    months, years = {"unit": "months", "unit-column": "in", "divide": 12}, {"unit": "years", "unit-column": "in"}
    np.testing.assert_array_equal(read(path, units={"age": [months, years]}).inputs[:, 0], [1.5, 4, NAN])
    with pytest.raises(
        DataError, match=r"line 3, column 'in': 'Years' is a unit of 'age' that the site's units do not"
    ):
        read(path, units={"age": months})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"units": {"aeg": 2}}, "no column 'aeg': correct the site's units"),
        ({"values": {"gender": {"x": "M"}}}, "no column 'gender': correct the site's values"),
        ({"units": {"sex": 2}}, "units name 'sex', which the task does not take as a number"),
        (
            {"values": {"sex": {"M": "man"}}},
            "line 2, column 'sex': 'M', which the site's values make 'man', is not one",
        ),
        ({"rename": {"age": "age", "born": "age"}}, "columns 1 and 4 could both be 'age'"),
        ({"values": {"sex": {"m": "M", "M": "F"}}}, "values.sex gives 'M' two meanings"),
        ({"units": {"age": 0}}, "units.age.0.multiply: should be greater than 0"),
        ({"units": {"age": {"above": 5, "below": 2}}}, "no number is above 5 and below 2"),
        ({"units": {"age": {"times": 2}}}, "units.age.0: 'times' is no key of a conversion; .*multiply"),
    ],
)
def test_a_mistaken_entry_is_refused(keys, cause, tmp_path):
    with pytest.raises((DataError, SettingsError), match=cause):
        read(saved(tmp_path, ["age,sex,dead,born", "61,M,yes,1960", "40,F,no,1981"]), **keys)


def test_an_entry_that_matches_nothing_is_named_where_it_could_hide_a_mistake(tmp_path):
    path = saved(tmp_path, ["age,sex,dead", "61,M,yes", "300,F,no"])
    assert "no column 'eta', which the site's rename gives, so its column 'age' is read" in (
        read(path, rename={"eta": "age"}).warnings
    )
    assert "column 'age' has no cell '3000'" in read(path, values={"age": {"3000": 90}}).warnings
    assert not read(path, values={"sex": {"M": "M", "F": "F", "U": ""}}).warnings


def test_an_unknown_spelling_gets_the_entry_that_would_settle_it(tmp_path):
    with pytest.raises(DataError, match=r"""'Male' is not one of F, M; .* values."sex" = { "Male" = "M" }"""):
        read(saved(tmp_path, ["age,sex,dead", "61,Male,yes"]))
