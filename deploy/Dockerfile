# From the repository's root: docker build -f deploy/Dockerfile -t arrestor .

# Bookworm's glibc is old enough for the binary to run in most other images too, as the chart's bridges need.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
# Without default features there is no embedded Postgres, which only `arrestor dev` uses.
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target,sharing=locked \
    cargo build --release --locked --no-default-features \
    && install --strip target/release/arrestor /usr/local/bin/arrestor

FROM debian:bookworm-slim
# A new named volume takes its owner from the directory that it is mounted on.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 arrestor \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/arrestor --shell /usr/sbin/nologin arrestor \
    && install --directory --owner 10001 --group 10001 --mode 0700 /var/lib/arrestor
COPY --from=build /usr/local/bin/arrestor /usr/local/bin/arrestor
# By number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
WORKDIR /var/lib/arrestor
ENTRYPOINT ["arrestor"]
