name: Submission

# This runs a pull request's code, so it must stay on pull_request, with no secrets and no right to write.
on:
  pull_request:
    paths: [leaderboard/results/**, methods/**]

permissions:
  contents: read

jobs:
  review:
    runs-on: ubuntu-latest
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v7
        with:
          path: change
          fetch-depth: 2
          persist-credentials: false
      # The checkout is a merge commit, and its first parent is the base that the pull request was merged into.
      # The base branch's tip may have gained other entries since, which would look as if this one had removed them.
      - run: git -C change worktree add --detach ../base HEAD^1
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      # The base's cfbench does the checking, so that a pull request can't change its rules or suites.
      - run: make -C base setup
      - run: base/.venv/bin/cfbench review change --base base >> "$GITHUB_STEP_SUMMARY"
