"""The complement form of the subjects that a fit has read."""

from hypothesis import given, settings
from hypothesis import strategies as st

from blocknas.storage.records import FitRecord

SUBJECTS = [f"s{number}" for number in range(9)]
subject_lists = st.sets(st.sampled_from(SUBJECTS)).map(sorted)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(["fit", "validate", "score"]), subject_lists), subject_lists)
def test_compact_record_lists_at_most_half_and_loses_no_subject(read, candidates):
    record = FitRecord.model_construct(read=read)
    compact_record = record.compact_subject_lists(SUBJECTS)
    for subjects in [*compact_record.read.values(), *compact_record.unread.values()]:
        assert len(subjects) <= len(SUBJECTS) / 2
    expected = {purpose: sorted(set(subjects) & set(candidates)) for purpose, subjects in read.items()}
    assert record.find_read_subjects(candidates) == compact_record.find_read_subjects(candidates) == expected
