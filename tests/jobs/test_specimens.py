import pytest
import transformers

import shardwright as sw
from shardwright.jobs.specimens import shrunken


def test_a_config_without_heads_is_not_shrunk():
    with pytest.raises(sw.ModelError, match="Cannot shrink a ResNetConfig"):
        shrunken(transformers.ResNetConfig(), sw.Layout())
