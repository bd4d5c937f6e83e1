# shellcheck shell=bash
# Does what the reader of a page would do: answers prompts, runs nodes in the background, and stops them at the end.
# Commands that need Docker, Kubernetes, AWS or a release build are checked as far as possible without them.

unset SILTLOG_STORE
export SILTLOG_KAFKA_LISTEN=$HOST:9092 SILTLOG_HTTP_LISTEN=$HOST:8080 AWS_ENDPOINT_URL=http://$HOST:9000
export AWS_ACCESS_KEY_ID=minioadmin AWS_SECRET_ACCESS_KEY=minioadmin
ln -s "$REPOSITORY/infra" infra
binary=$(command -v siltlog)
started=()

stop_all() {
  local index
  for ((index = ${#started[@]} - 1; index >= 0; index--)); do
    kill "${started[index]}"
    wait "${started[index]}" || true
  done
  started=() default_node=
}
trap stop_all EXIT

# Usage: launch WORD COMMAND... Starts the command in the background, and waits until it has printed WORD.
launch() {
  local output
  output=$(mktemp -p "$HOME")
  "${@:2}" >"$output" 2>&1 &
  until grep -q "$1" "$output"; do
    kill -0 "$!" || { cat "$output" >&2 && return 1; }
    sleep 0.05
  done
  started+=("$!")
}

siltlog() {
  case " $* " in
    " serve "*)
      # Stops the node that has the default ports, as the reader would with Ctrl-C.
      if [[ $* != *--http-listen* && -n ${default_node:-} ]]; then
        kill "$default_node" && wait "$default_node"
        mapfile -t started < <(printf '%s\n' "${started[@]}" | grep -vx "$default_node")
      fi
      launch 'http listening' "$binary" "$@"
      [[ $* == *--http-listen* ]] || default_node=${started[-1]}
      ;;
    # The reader would wait until the mirror has caught up, which is when it exits without its last flag.
    " mirror "*" --follow ") "$binary" "${@:1:$#-1}" ;;
    *" --follow "*) launch . "$binary" "$@" ;;
    " user add "* | " user alter "*) "$binary" "$@" <<<password ;;
    *" --yes "*) "$binary" "$@" ;;
    " topic alter "* | " topic trim "* | " topic delete "* | " group reset "* | " table rebuild "* | \
      " topic promote "* | \
      " table delete "* | " group delete "* | " transaction abort "* | *" --drop-damaged "*) "$binary" "$@" --yes ;;
    *) "$binary" "$@" ;;
  esac
}

curl() {
  if [[ $1 == --user ]]; then set -- --user "$2:password" "${@:3}"; fi
  command curl --silent --show-error --fail-with-body "$@"
}

cargo() {
  case $* in
    "run --release -- "*) siltlog "${@:4}" ;;
    "install --locked --path ." | "install --locked --git "*" siltlog") ;;
    *) return 1 ;;
  esac
}

# The query engines are installed already, so this only checks that they are the ones that the page names.
pip() {
  local package
  [[ $1 == install ]]
  for package in "${@:2}"; do grep -qF "$package==" "$REPOSITORY/tests/clients/iceberg/requirements.txt"; done
}

# Also keeps the output in the file `printed`, for a page's setup to check.
python3() {
  "$ENGINES/bin/python" "$@" | tee printed
}

docker() {
  case $* in
    "compose "*" up --build") docker-compose "${@:2:2}" config --quiet ;;
    "build --file "*) test -f "$3" ;;
    "push "*) ;;
    *) return 1 ;;
  esac
}

helm() {
  [[ "$1 $2" == "upgrade --install" ]]
  command helm template "${@:3}" >/dev/null
}

# Checks only that a script exists, because running it would run these tests again.
script() {
  test -x "$REPOSITORY/$1"
}

local_cluster() {
  launch '^commands' infra/local-cluster siltlog-cluster "$HOST"
}

with_minio() {
  MINIO_UPDATE=off MINIO_BROWSER=off launch API minio server "$HOME/minio" --address "$HOST:9000"
  until curl "http://$HOST:9000/minio/health/cluster" 2>/dev/null; do sleep 0.05; done
}

with_certificate() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -config /dev/null -subj /CN=node \
    -addext "subjectAltName=IP:$HOST" -keyout node.key -out node.pem
  export CURL_CA_BUNDLE=$PWD/node.pem
}

# Creates the topic `orders` with one order for each of the last ten days. The group `billing` has read none of them.
with_orders() {
  local age
  siltlog topic create orders -p 6 --if-not-exists
  for age in {9..0}; do
    echo "{\"id\": \"o-$age\", \"at\": \"$(date -ud "-$age days" +%FT%TZ)\"}"
  done | siltlog produce orders --key-field id --timestamp-field at -p 3
  siltlog group reset billing --topic orders --to start
}

# Starts a node on a store of its own, which stands in for a Kafka cluster and its schema registry.
with_source() {
  SILTLOG_STORE=$(mktemp -d -p "$HOME")/source
  export SILTLOG_STORE
  with_orders
  siltlog schema add orders-value - <<<'"string"' --type avro
  siltlog serve --kafka-listen "$HOST:9192" --http-listen "$HOST:8081" --registry-listen "$HOST:8181"
  unset SILTLOG_STORE
}
