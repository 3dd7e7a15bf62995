# The server on Intel's PyTorch image. This file is linted, but it has never been built or run.
#
#   docker build -f deploy/Dockerfile -t optimum-gen-hpu .

# The release must match the host's driver. Only a `pytorch-installer` image has lazy mode.
ARG GAUDI_IMAGE=vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0:latest
FROM ${GAUDI_IMAGE}

WORKDIR /opt/optimum-gen-hpu

# This environment inherits Intel's torch and pins it, so pip fails rather than replace it. A base image
# without Intel's bridge fails here.
COPY scripts/create_venv.py scripts/
RUN python3 scripts/create_venv.py venv
ENV PATH=/opt/optimum-gen-hpu/venv/bin:$PATH \
    PIP_CONSTRAINT=/opt/optimum-gen-hpu/venv/constraints.txt

COPY LICENSE README.md pyproject.toml setup.cfg source/
COPY optimum_gen_hpu source/optimum_gen_hpu
RUN python -m pip install --no-cache-dir "./source[serve]" "transformers>=5"

# Mount volumes here, so that checkpoints and the bridge's logs outlive the container.
ENV HF_HOME=/models \
    HABANA_LOGS=/var/log/habana_logs \
    PYTHONUNBUFFERED=1

EXPOSE 8000
ENTRYPOINT ["optimum-gen-hpu"]
CMD ["serve", "--help"]
