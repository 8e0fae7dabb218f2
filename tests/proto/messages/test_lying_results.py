import pytest

from fedtide_proto.errors import MalformedError
from fedtide_proto.messages.results import SiteResult
from fedtide_proto.messages.setup import write_json
from fedtide_proto.score_counts import SIZE


@pytest.mark.parametrize("lie", [{"metrics": {"loss": 1.7e308}}, {"intervals": {"loss": [-1e200, 0]}}])
def test_a_value_that_would_overflow_a_mean_is_refused(lie):
    with pytest.raises(MalformedError):
        SiteResult.read(write_json(lie))


def test_bins_of_one_class_give_no_auc_whatever_the_confusion_matrix_says():
    counts = [5, *[0] * (SIZE - 5), 1, 1, 1, 1]
    metrics = SiteResult.pooled({"delivered": counts}).metrics
    assert (metrics["sensitivity"], "auc" in metrics) == (0.5, False)
