"""What the usual column names mean."""

from typing import NamedTuple


def _names(text: str) -> set[str]:
    return set(text.split())


SOURCES = _names(
    "source src content text article document input inputs body dialogue passage question prompt instruction "
    "source_text input_text 正文 内容 原文 文本 文章 输入 內容 內文"
)
ANSWERS = _names("answer answers answers.text")
TARGETS = ANSWERS | _names(
    "target tgt title summary highlights headline output outputs targets completion response label target_text "
    "标题 摘要 题目 输出 目标 標題 标签"
)
# An abstract is the source of a title, and the target of an article.
EITHER = _names("abstract abst 摘要")
USUAL = SOURCES | TARGETS | EITHER
# A model that is trained without one of these has lost a part of its task.
PARTS_OF_THE_INPUT = _names(
    "instruction instructions context contexts prefix question query prompt input system system_prompt history "
    "passage premise hypothesis choices options background evidence 指令 问题 上下文 背景 选项"
)


class Layout(NamedTuple):
    columns: tuple[str, ...]
    template: str  # with the columns by position


# Sources that well-known data sets spread over several columns.
LAYOUTS = (
    Layout(("instruction", "input"), "{0}\n\n{1}"),
    Layout(("instruction", "context"), "{0}\n\n{1}"),
    Layout(("question", "context"), "question: {0} context: {1}"),
    Layout(("prefix", "input_text"), "{0}: {1}"),
)
