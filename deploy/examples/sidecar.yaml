# vLLM on the 8 GPUs of one node, with expertd beside it.
daemon:
  image: expertd:0.2.0-cuda
server:
  image: expertd:0.2.0-vllm
gpu:
  count: 8
