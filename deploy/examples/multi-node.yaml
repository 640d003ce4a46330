# SGLang on 2 nodes of 8 GPUs, over RDMA. First make the peers' secret:
#   kubectl create secret generic expertd-peers --from-file=secret=<(openssl rand -hex 32)
nodes: 2
peers:
  secretName: expertd-peers
rdma:
  resources: {rdma/hca: 1}
server:
  image: expertd:0.2.0-sglang
  command:
    - python3
    - -m
    - sglang.launch_server
    - --model-path=deepseek-ai/DeepSeek-V3
    - --tp-size=16
    - --dp-size=16
    - --enable-dp-attention
    - --moe-a2a-backend=deepep
    - --nnodes=$(NODES)
    - --node-rank=$(NODE_RANK)
    - --dist-init-addr=$(LEADER):20000
    - --host=0.0.0.0
    - --port=8000
