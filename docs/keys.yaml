# What the keys of task, profile and suite files mean, by the name of their schema. make_reference.py adds their choices
# and defaults from the code, and refuses a key that is missing here. A key whose name says it all has no text.

Task:
  task: The task's name.
  description: A line for listings.
  tag: Names of groups. Giving one as `--task` runs all tasks that have it.
  dataset_path: A hub id, or a folder or table whose path is absolute or begins with `./` or `../`.
  dataset_name: The hub data set's config.
  table: Says that the data is [a table without splits](file-formats.md#local-copies-of-data-sets).
  training_split: The split for training, calibration and few-shot examples.
  test_split: The split that is evaluated.
  sample_by: Use `row` for translations of one data set, and `context` to keep one row for each editable text.
  doc_to_text: The plain prompt, which stops right before the label, option or answer, or just a column's name.
  doc_to_choice: A list of labels, or the source of each row's own options.
  output_type: Use `generate_until` for the model's own answer, and `loglikelihood` for the one in `doc_to_target`.
  generation_kwargs: Settings that ask for sampling or beams are refused.
  gen_prefix: The words with which the answer begins. What follows is explained.
  log: Says that the rows are [chats, or questions with passages](chats.md#task-files). It gives the other keys their defaults.
  distractors: "[Adds similar passages](chats.md#task-files) of other rows to each row's own."
  statements: Explains each sentence of an answer by itself.
  length_normalised: Divides an option's score by its number of characters, as lm-evaluation-harness's `acc_norm` does.
  doc_to_target: >-
    The source of the label (its word, or its position from 0), of the right option (its text, letter or position), or
    of the right answers.
  evidence: The source of quotations that people marked, each alone or with its offset.
  label_values: For each label, the values that stand for it in the data.
  unlabelled: The values that mean no label.
  fields: "The editable fields with their sources, as in `{text: sentence}`. By default, the columns in `doc_to_text`."
  fixed_fields: Placeholders with their sources, which are never scored or edited. A cross-encoder takes one, `query`.
  replace: Literal replacements to make in every text.
  anonymise: Turns @-handles and e-mail addresses into `@user`.
  max_words: Longer texts are left out, also in training.
  min_editor_words: Editors do not train on shorter texts.
  shortcut: "[Plants that rule](protocol.md#planted-shortcuts)."
  twin: Explains [a twin](protocol.md#twins) of the predictor.
  chat: The prompt for a chat model.
  tuned_prompt: The prompt for a fine-tuned causal model. By default `doc_to_text`.
  cues: For each label, the words that steer [the editors](protocol.md#editors).
  defaults: Options of `evaluate` that apply where the user gives none.
  profiles: For each profile's name, its changes for this task.
  metadata:
TableOptions:
  url: Where cfbench downloads the file, once.
  origin: Where users can get the file.
  test_share: The share of rows in the test split, on average.
  split_by: The column whose hash decides a row's split. By default the text.
  encoding:
  sheet:
  header:
  labels_optional: Keeps rows that have no label.
  keeps_broken_lines: Reads a line that is not JSON as a row that cannot be explained, instead of stopping.
  skips_unusable_rows: Leaves out and counts a row with an unusable cell, instead of stopping.
Generation:
  until: The strings before which an answer ends.
  plain_until: Further such strings, which do not apply in a chat.
  max_gen_toks:
Log:
  messages: The source of a chat's messages.
  tools: The source of its tools.
  question: In place of a chat, the source of the question.
  passages: The source of the list of passages.
  answer: The source of the logged answer. A chat's is its last message.
  generate: The model writes an answer even where the log has one.
  sources: The roles whose messages are sources. By default, all.
  explain_thoughts: The statements are the sentences of the thoughts.
Distractors:
  column: The column with one passage, which `log` names as its `passages`.
  count: How many others are added.
  max_words: Rows with a longer passage are not used.
Chat:
  user: The message. By default `doc_to_text`.
  answer: How the reply begins.
Defaults: {unit: , top_k: , levels: , metric: , strategies: }
Metadata:
  version: Raise it when the task's meaning changes.

Profile:
  profile: The profile's name.
  description: A line for listings.
  limit: The number of examples.
  encoder: The model for any predictor, editor or generator that names none.
  predictor: The model that is explained.
  planted_predictor: On a task with a planted shortcut, it replaces a predictor that is not trained.
  editors: Editors by name.
  neutral: >-
    The editor of `neutral`. By default it is the first masked editor's or generator's model, with roberta-base in place
    of uncased BERT and distilbert.
  generators: Generators by name.
  strategies: Those that a task's run applies after `neutral`.
  unit: For tasks with labels, in place of words.
  metric: For tasks with labels, in place of drop.
  method_options: "Default options by method, as in `kernelshap: {samples: 25}`."
ModelSpec:
  model: A hub id or a folder.
  parameters: Their number, so that a run that cannot fit in memory is refused before any download.
  training: "[A recipe](#training), if cfbench is to fine-tune the model."
PredictorSpec:
  trained_on: Another task to train on, with the same labels and fields.
  adapter: As `--adapter`.
  family:
  prompt: As `--prompt-style`.
  num_fewshot: As `--num-fewshot`.
  calibration_texts: The number of training texts to calibrate on.
  name: Its name in results.
  labels_in_order: A classifier's outputs are the task's labels in order, whatever the model calls them.
  truncate: Cuts texts to the model's window, instead of leaving them out.
  max_tokens: A smaller window, or with T5 a larger one.
  target: As `--target`.
  threshold: As `--threshold`.
  hypothesis_template: Makes an NLI model a zero-shot classifier.
  function_to_apply: As `--function-to-apply`.
  truncation_side: As `--truncation-side`.
  truncation: Which text of a pair is cut. By default the longer.
  chat_template_args: As `--chat-template-args`.
TrainingData:
  task:
  split: By default its training split.
EditorSpec:
  kind:
  guidance: The strength γ of [the steering](protocol.md#editors).
  decoding: Only a causal editor can decode freely.
  extra_tokens: How many more tokens than the span had a causal editor may write.
  beams: The beams of free decoding, and the candidates that a constrained causal editor tries.
  window: The most tokens of text that the editor sees at once.
  offensive: >-
    Whether it may write an obscenity or a slur that the text lacks. `neutral` avoids them by default, and the others do
    on your own data.
NeutralSpec:
  edits: The edits at each level, up to 5, each with other replacements.
  similarity_penalty: The weight of [the cosine](protocol.md#the-neutral-strategy).
GeneratorSpec:
  kind: A `cmlm` also reads a label, and needs `training`.
  window: As for an editor.
Training:
  steps: Give this or `epochs`.
  epochs:
  batch_size:
  learning_rate:
  schedule: "`linear` warms up and then decays. `halving` halves the rate three times."
  lora: Without it, the model is fine-tuned in full.
  seed:
  freeze_embeddings: Leaves the input embeddings unchanged. They are most of a multilingual model's weights.
  early_stopping: Keeps the best weights, by accuracy for a predictor and by loss for other models.
Lora:
  rank:
  alpha: By default twice the rank.
EarlyStopping:
  patience: Validations without improvement.
  every: Steps between validations.
  texts: Training texts to hold out, but at most a tenth.

SuiteFile:
  suite: The suite's name.
  version: Raise it when a change gives other figures.
  description:
  explains: What it explains, such as "A classifier". The site offers such suites first, under this name.
  order: Its position on the site, lowest first.
  seed:
  limit: The number of examples in each run.
  slow_limit: The size of the small sample, for `slow_methods` and [slow entries](leaderboard.md#run-a-suite).
  most_passes: The most passes that an entry may cost for an example of the whole sample. By default, any number.
  oracle: The results of `random` also hold [the oracle](protocol.md#controls), which the board shows as a ceiling.
  min_runs: A method with results on fewer runs gets no overall rank.
  unit:
  metric:
  strategies:
  compact: Submitted results have [the compact form](file-formats.md#the-samples-file).
  keeps_texts: Submitted results keep their texts. Only for data that the project owns.
  models: For each hub model, [its pin](leaderboard.md#define-or-change-a-suite).
  runs:
ModelPin:
  revision: The commit.
  files: The digest of its model files.
SuiteRun:
  task:
  profile:
  methods: Those that the board should have.
  ood: Those that also get out-of-distribution rates.
  slow_methods: Further methods, which get only `slow_limit` examples.
  limit: In place of the suite's.
  unit: In place of the suite's.
  most_passes: In place of the suite's.
  top_k: In place of the default levels.
