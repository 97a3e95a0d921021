#!/usr/bin/env bash
# What each host of a job runs: bash train.sh HEAD_ADDRESS HOSTS THIS_HOST
#
# It has TARGET answer PROMPTS, and trains on the answers. WORK is a folder that every host sees.
# DATA_FLAGS and TRAIN_FLAGS hold further flags. Run it again to resume.
set -euo pipefail

shared=(--target="$TARGET" --processes="$2" --process_id="$3")
port=${PORT:-8476}
read -ra data_flags <<< "${DATA_FLAGS:-}"
read -ra train_flags <<< "${TRAIN_FLAGS:-}"

specjax data --prompts="$PROMPTS" --max_new_tokens=4096 --features=online "${data_flags[@]}" \
  --output="$WORK/corpus" --coordinator="$1:$port" "${shared[@]}"
# exec, so that SIGTERM reaches the trainer, which then saves.
exec specjax train "${train_flags[@]}" --data="$WORK/corpus" \
  --output="$WORK/drafter" --coordinator="$1:$((port + 1))" "${shared[@]}"
