FROM python:3.11-slim

# On x86-64, torch brings its own CUDA libraries, so one image serves GPUs and CPUs.
ARG EXTRAS=audio,images,dedupe,documents,translate-gpu,paddle,excel,s3,flower

# torch hands some operations on a GPU to Triton, which compiles them with a C compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[${EXTRAS}]" \
    && install -d -m 1777 /cache /data

# Compose runs this as the host's user, who has no name and no home in here.
ENV CELERY_APP=batchmill.worker HOME=/cache USER=batchmill HF_HOME=/cache/huggingface
USER 1000:1000
WORKDIR /data
CMD ["batchmill", "--help"]
