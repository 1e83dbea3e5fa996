#!/usr/bin/env bash
# Run it on each of NNODES machines, with the same arguments for `ernie-mt train`.
#   MASTER     the first node's address or name and a free port, on a private network: 10.0.0.1:29600
#   NODE_RANK  0 on the first node, 1 on the second, ...
#   HOST       this node's address; default: the one from which it reaches MASTER
#   NPROC      ranks on each node; default: one for each GPU
# When a node fails, the others' ranks exit too. Each node restarts, and waits for the rest.
set -euo pipefail
export ERNIE_MT_MULTI_NODE=1
exec bash "$(dirname "${BASH_SOURCE[0]}")/train_node.sh" "$@"
