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
      - uses: actions/checkout@v4
        with:
          path: change
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.base_ref }}
          path: base
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The base's cfbench does the checking, so that a pull request can't change its rules or suites.
      - run: make -C base setup
      - run: base/.venv/bin/cfbench review change --base base >> "$GITHUB_STEP_SUMMARY"
