# Trains a drafter on eight TPU chips with SkyPilot. Unverified on a real cluster. From the repository's root:
#
#     sky jobs launch launch/cloud/skypilot_tpu.yaml --env BUCKET=your-bucket
#
# The bucket holds prompts.jsonl. A preempted job resumes from the checkpoints there.
name: specjax-tpu
num_nodes: 1
workdir: .

resources:
  accelerators: tpu-v6e-8
  accelerator_args:
    runtime_version: v2-alpha-tpuv6e
  use_spot: true

envs:
  BUCKET: null
  TARGET: Qwen/Qwen3-8B
  PROMPTS: /bucket/prompts.jsonl
  WORK: /bucket/specjax
  DATA_FLAGS: ""
  TRAIN_FLAGS: --flagfile=qwen3_8b_budget16 --flagfile=tpu

# The mount uploads a whole file whenever it is closed. So the corpus's journal and metrics.jsonl
# stay open. A preemption loses the answers of an unfinished shard, and the steps since a checkpoint.
file_mounts:
  /bucket:
    source: gs://${BUCKET}
    mode: MOUNT

setup: |
  pip install uv
  uv venv --allow-existing --python 3.11 ~/specjax
  uv pip install --python ~/specjax '.[tpu]' gcsfs

run: |
  export PATH=~/specjax/bin:$PATH
  # Orbax writes to the bucket itself: a mount cannot rename a folder at one stroke.
  export TRAIN_FLAGS="--checkpoints=gs://$BUCKET/specjax/checkpoints $TRAIN_FLAGS"
  head=$(head -n 1 <<< "$SKYPILOT_NODE_IPS")
  exec bash launch/cloud/train.sh "$head" "$SKYPILOT_NUM_NODES" "$SKYPILOT_NODE_RANK"
