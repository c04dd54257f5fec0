# One image, two jobs: the operator, and the init container that copies the agent into
# training pods. It holds no torch.
ARG BASE=python:3.11-slim

FROM $BASE AS base
# The official images ship without .pyc files, and a read-only root could never write them:
# every start, that of each training pod included, would compile the standard library again.
RUN python -m compileall -qq "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

# Installing the project with empty packages brings in its dependencies, in a layer that only
# a change to pyproject.toml rebuilds.
FROM base AS dependencies
COPY pyproject.toml /src/
RUN mkdir -p /src/operator/trimtab_operator /src/workload/trimtab \
 && touch /src/README.md /src/operator/trimtab_operator/__init__.py /src/workload/trimtab/__init__.py \
 && python -m venv /opt/trimtab \
 && /opt/trimtab/bin/pip install --no-cache-dir "/src[operator]" \
 && /opt/trimtab/bin/pip uninstall --yes trimtab pip \
 && rm -r /src

# The project alone, at the same path. The tools that build it are left behind.
FROM base AS project
RUN python -m venv /opt/tools \
 && /opt/tools/bin/pip install --no-cache-dir hatchling \
 && python -m venv --without-pip /opt/trimtab
WORKDIR /src
COPY . ./
RUN /opt/tools/bin/hatchling build --target wheel \
 && /opt/tools/bin/pip --python /opt/trimtab install --no-deps dist/*.whl

FROM dependencies
ENV PATH=/opt/trimtab/bin:$PATH PYTHONUNBUFFERED=1
COPY --from=project /opt/trimtab /opt/trimtab
# Numeric, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["python", "-m", "trimtab_operator.kube"]
