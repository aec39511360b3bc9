import numpy as np
import polars as pl
import pyarrow as pa
import pytest

FORMATS = {
    "pandas": lambda table: table,
    "objects": lambda table: table.astype({"town": object, "street": object}),
    "categories": lambda table: table.astype({"town": "category", "street": "category"}),
    "nullable": lambda table: table.convert_dtypes(),
    "records": lambda table: table.to_dict("records"),
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
}


@pytest.mark.parametrize("convert", FORMATS.values(), ids=FORMATS)
def test_few_rows_get_the_predictions_of_a_large_frame(classifier, make_houses, convert):
    table = make_houses(400, 2)[0]
    table.loc[1:4, "town"], table.loc[5, "area"] = [None, "Unseen", " Bath ", "CORK"], np.nan
    expected = classifier.predict_proba(table)
    for rows in slice(0, 1), slice(1, 2), slice(2, 3), slice(3, 6), slice(10, 110):
        np.testing.assert_allclose(classifier.predict_proba(convert(table[rows])), expected[rows], rtol=0, atol=1e-6)


def test_infinity_in_one_row_is_an_error(regressor, make_houses):
    with pytest.raises(ValueError, match=r"'area'.*not finite"):
        regressor.predict(make_houses(1, 0)[0].assign(area=np.inf))


def test_one_program_equals_the_members_run_separately(blended_classifier, make_houses):
    table, ensemble = make_houses(50, 1)[0], blended_classifier._get_ensemble()
    values, row_count = blended_classifier._parse_rows(table)
    x = ensemble.encoding.build_matrix(values, row_count)
    expected = np.mean([ensemble.predict_member(member, x, values, "numpy", 1) for member in ensemble.members], axis=0)
    np.testing.assert_allclose(blended_classifier.predict_proba(table), expected, atol=1e-6)
