include: _rag.yaml
task: hotpot_qa_rag
description: A chat model's answers to questions that need two of three paragraphs (HotpotQA; Yang et al. 2018).
dataset_path: hotpotqa/hotpot_qa
dataset_name: distractor
max_words: 220
log:
  question: question
  passages: |- # the two supporting paragraphs, and the first other one
    {% set kept = namespace(passages=[]) %}
    {% set other = context.title | reject("in", supporting_facts.title) | first | default("") %}
    {% for title, sentences in zip(context.title, context.sentences) if title in supporting_facts.title or title == other %}
    {% set kept.passages = kept.passages + [sentences | map("trim") | select | join(" ")] %}
    {% endfor %}
    {{kept.passages}}
metadata: {version: 1}
