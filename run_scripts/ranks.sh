# Sourced by the launch scripts. NPROC defaults to the number of visible GPUs, or 1 without any.
if [[ -z ${NPROC:-} ]]; then
  if [[ -n ${CUDA_VISIBLE_DEVICES:-} ]]; then
    NPROC=$(awk -F, '{print NF}' <<<"$CUDA_VISIBLE_DEVICES")
  else
    NPROC=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU') || NPROC=1
  fi
fi
