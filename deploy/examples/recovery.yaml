# vLLM on the 8 GPUs of one node, which goes on serving if it loses up to two of its ranks.
server:
  command:
    - expertctl
    - run
    - --survive=2
    - --timeout=30s
    - --
    - vllm
    - serve
    - Qwen/Qwen3-30B-A3B
    - --data-parallel-size=$(GPUS)
