#!/bin/bash
# Copies the committed files to every host of a Cloud TPU slice, and trains there:
#
#     launch/tpu.sh NAME ZONE --config=configs/sokoban.py:qwen2.5-3b --workdir=/mnt/shared/runs/3b
#
# The hosts need Python 3.11 or later, and --workdir on a file system that all of them mount.
set -euo pipefail

if [ $# -lt 3 ]; then
    echo "Usage: $0 NAME ZONE --config=... --workdir=..." >&2
    exit 2
fi
name=$1
everywhere=(--zone="$2" --worker=all)
shift 2

archive=$(mktemp)
trap 'rm -f "$archive"' EXIT
git -C "$(dirname "$0")/.." archive HEAD >"$archive"
gcloud compute tpus tpu-vm scp "$archive" "$name:ragen-jax.tar" "${everywhere[@]}"
gcloud compute tpus tpu-vm ssh "$name" "${everywhere[@]}" --command="
    set -e
    mkdir -p ragen-jax && cd ragen-jax && tar -xf ../ragen-jax.tar
    python3 -m venv .venv
    .venv/bin/pip install --quiet 'jax[tpu]' -r requirements.txt
    .venv/bin/python launch/train.py --distributed $(printf '%q ' "$@")"
