from types import SimpleNamespace

from shardwright import Layout, Options
from shardwright.jobs.finetune.prepare import prepare
from shardwright.jobs.finetune.settings import Settings
from tests.jobs.small import LONGEST


def test_a_long_transcript_that_is_written_rightly_has_no_errors(flags):
    job = prepare(Settings(**flags), Layout(), Options())
    clips = [job.clips[0]._replace(text="ab " * (LONGEST // 3 - 3) + "c")]

    def generate(max_new_tokens, **_):
        assert 4 + max_new_tokens <= LONGEST
        return job.objective.labels(clips)[:, : 3 + max_new_tokens]

    assert job.objective.judge(SimpleNamespace(generate=generate), None, clips)[0].word_errors == 0
