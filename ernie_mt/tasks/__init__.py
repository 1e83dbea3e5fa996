"""The tasks and their heads, the task registry, and task groups."""

from ernie_mt.corpus.store.schema import NO_LABEL
from ernie_mt.tasks import (  # noqa: F401  Importing a task registers it.
    discourse_relation,
    ir_relevance,
    labelled,
    masked_lm,
    multi_label,
    question_answering,
    reranking,
    retrieval,
    sentence_pairs,
    sentence_reordering,
    token_tasks,
)
from ernie_mt.tasks.base import Example, Passage, Task, TaskOptions, TokenTask, register
from ernie_mt.tasks.group import TaskGroup, load_task_group
from ernie_mt.tasks.heads.base import FeedSpec, Head, TaskHead
from ernie_mt.tasks.heads.example import ClassificationHead, ExampleHead, RegressionHead
from ernie_mt.tasks.heads.token import TokenHead
from ernie_mt.tasks.packed import PackedTokens
from ernie_mt.tasks.spec import TaskSpec

__all__ = [
    "NO_LABEL",
    "ClassificationHead",
    "Example",
    "ExampleHead",
    "FeedSpec",
    "Head",
    "PackedTokens",
    "Passage",
    "RegressionHead",
    "Task",
    "TaskGroup",
    "TaskHead",
    "TaskOptions",
    "TaskSpec",
    "TokenHead",
    "TokenTask",
    "load_task_group",
    "register",
]
