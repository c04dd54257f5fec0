# Stands in for a user's training image: Python, torch and accelerate, and nothing of Trimtab's.
# The packages come from a volume on /opt/trainer (see packages.py), because copying a gigabyte
# to every node would take longer than the tests.
ARG BASE
FROM $BASE
RUN python -m compileall -qq "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
 && site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))') \
 && rm -rf "$site" && ln -s /opt/trainer/site-packages "$site"
ARG UID
RUN echo "trainer:x:$UID:$UID::/tmp:/bin/sh" >>/etc/passwd
ENV PATH=/opt/trainer/bin:$PATH
USER $UID
