# Targets:
#   cuda    expertd and expertctl with both backends. The container runtime supplies the driver.
#   cpu     the same without CUDA
#   server  SERVER, an image of vLLM or SGLang, with the wheel in place of DeepEP
# The argument JOBS limits the compilers that run at once. WHEEL_CUDA is the major release of CUDA
# that the wheel is built with: 13 needs a driver of 580 or later, so give 12 for a SERVER of CUDA 12.
# CMAKE_OPTIONS go to the build of `cuda`: -DCMAKE_CUDA_ARCHITECTURES=90 leaves out Blackwell's code.
ARG BASE=debian:bookworm-slim
ARG SERVER=vllm/vllm-openai
ARG WHEEL_CUDA=13

FROM $BASE AS toolchain
WORKDIR /src
COPY scripts/common.sh scripts/
RUN bash -c '. scripts/common.sh && install_packages "${build_packages[@]}" dpkg-dev file'
ARG JOBS
ENV CCACHE_DIR=/var/cache/ccache CMAKE_BUILD_PARALLEL_LEVEL=$JOBS

FROM toolchain AS build-cpu
COPY . .
RUN --mount=type=cache,target=/var/cache/ccache EXPERTD_CUDA=OFF scripts/package

# nvcc and NCCL come from NVIDIA's wheels.
FROM toolchain AS toolchain-cuda
COPY .ci/cuda-requirements.txt .ci/
RUN bash -c '. scripts/common.sh && provide_nvcc'
ENV EXPERTD_CUDA=ON CUDACXX=/src/build-tools/cuda/nvidia/cu13/bin/nvcc

FROM toolchain-cuda AS build-cuda
ARG CMAKE_OPTIONS
COPY . .
RUN --mount=type=cache,target=/var/cache/ccache scripts/package $CMAKE_OPTIONS

FROM toolchain-cuda AS toolchain-wheel-13

# nvcc 12 comes from conda-forge.
FROM toolchain AS toolchain-wheel-12
RUN bash -c '. scripts/common.sh && install_packages ca-certificates'
COPY --from=mambaorg/micromamba:2 /bin/micromamba /usr/local/bin/

FROM toolchain-wheel-$WHEEL_CUDA AS build-wheel
ARG WHEEL_CUDA
COPY . .
RUN --mount=type=cache,target=/var/cache/ccache scripts/wheel --cuda "$WHEEL_CUDA"

FROM $SERVER AS server
COPY --from=build-wheel /src/build-wheel/dist/*.whl /tmp/
# With DeepEP gone, a command runs on expertd even without `expertctl run`.
RUN python3 -m pip uninstall --yes deep_ep sgl-deep-ep && \
    python3 -m pip install --no-cache-dir --no-deps /tmp/*.whl && rm /tmp/*.whl

FROM toolchain AS build-launcher
COPY deploy/image/with_ipc_lock.cc .
RUN g++ -O2 -o with-ipc-lock with_ipc_lock.cc

FROM $BASE AS runtime
# The chart starts the daemon through with-ipc-lock where it grants IPC_LOCK. The capability cannot
# be on expertd itself, which would then not start without it.
COPY --from=build-launcher /src/with-ipc-lock /usr/local/bin/
RUN apt-get update && \
    apt-get install --yes --no-install-recommends ibverbs-providers libcap2-bin libfabric1 && \
    rm -rf /var/lib/apt/lists/* && \
    setcap cap_ipc_lock=ep /usr/local/bin/with-ipc-lock && \
    useradd --uid 65532 --user-group --home-dir /tmp --shell /usr/sbin/nologin expertd && \
    install -d -o expertd -g expertd /run/expertd
HEALTHCHECK --interval=20s --timeout=10s CMD ["expertctl", "health", "--live"]
CMD ["expertd", "--init"]

FROM runtime AS cpu
COPY --from=build-cpu /src/build/deb/*.deb /tmp/
RUN apt-get update && apt-get install --yes --no-install-recommends /tmp/*.deb && \
    rm -rf /tmp/*.deb /var/lib/apt/lists/*
USER 65532:65532

FROM runtime AS cuda
# The transport gin loads the release of NCCL that it was compiled against.
COPY --from=toolchain-cuda /src/build-tools/cuda/nvidia/nccl/lib/libnccl.so.2 /usr/lib/
# A vendor's libfabric reaches a GPU's memory only if it finds the runtime under this name.
COPY --from=toolchain-cuda /src/build-tools/cuda/nvidia/cu13/lib/libcudart.so.13 /usr/lib/libcudart.so
COPY --from=build-cuda /src/build/deb/*.deb /tmp/
RUN apt-get update && apt-get install --yes --no-install-recommends /tmp/*.deb && \
    rm -rf /tmp/*.deb /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Some device plugins, such as GKE's, mount the driver here and leave the loader's cache as it is.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
ENV PATH=$PATH:/usr/local/nvidia/bin
USER 65532:65532
