# A PyTorch image in which every job is recorded. In a clone of gpuwatch:
#
#     docker build -f deploy/Dockerfile --build-arg GPUWATCH_REF=$(git rev-parse HEAD) -t train .

ARG BASE=pytorch/pytorch:2.10.0-cuda12.8-cudnn9-runtime

FROM rust:1.94.0-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
# The tag or commit to build. There is no default, so that an image never changes by itself.
ARG GPUWATCH_REF
COPY .git /gpuwatch.git
RUN git clone /gpuwatch.git /src && git -C /src checkout --detach "${GPUWATCH_REF:?give a tag or commit}"
RUN /src/scripts/package --arch "$(uname -m)" --out /dist
RUN mkdir /opt/gpuwatch && tar -xzf /dist/gpuwatch-*.tar.gz --strip-components=1 -C /opt/gpuwatch

FROM ${BASE}
COPY --from=build /opt/gpuwatch /opt/gpuwatch
ENV PATH=/opt/gpuwatch/bin:$PATH
ENV LD_PRELOAD=/opt/gpuwatch/lib/libgpuwatch.so
ENV GPUWATCH_DIR=/trace
# Apptainer reads this at each start. Its images are read-only, so unless a folder is bound at
# /trace, the traces go to trace/ in the job's own directory.
RUN mkdir -p /.singularity.d/env && echo 'if [ "$GPUWATCH_DIR" = /trace ] && ! grep -q " /trace " /proc/self/mountinfo; then export GPUWATCH_DIR=trace; fi' >/.singularity.d/env/91-gpuwatch.sh
# The build stops here if the library does not load in this image. It needs no GPU.
RUN mkdir -m 1777 /trace && gpuwatch doctor
