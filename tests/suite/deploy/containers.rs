//! Tests the Helm chart and the Compose file. Each container's command runs as a local process, with the container's
//! variables and files, at its own loopback address.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::*;
use serde_json::Value;
use siltlog_rig::{
    Certificates, Faults, Http, Process, Siltlog, Store, TerminateOnDrop, Tool, heavy_test_lock, repository,
    skipped_without, unused_host, wait_until,
};

use super::{elements, parse, text, yaml};
use crate::BINARY;
use crate::wire::{self, Wire};

const VALUES: &str = "store=s3://bucket/logs/main,image.repository=siltlog";
/// Helm values that turn on the chart's optional features.
const OPTIONAL_VALUES: &str = "tlsSecret=tls,peerSecret=own,httpHosts={log.example.com},image.pullSecrets={pull},\
    writer.credentialsSecret=keys,writer.env.SILTLOG_MAX_PRODUCERS=2000000,reader.cache.volume.hostPath.path=/mnt";

/// A container's specification, which is run as a local process.
#[derive(Default)]
struct Container {
    host: String,
    pod_name: String,
    /// The command line, including the image's entry point.
    command: Vec<String>,
    env: BTreeMap<String, String>,
    /// Replacements to make in the variables' values: the container's paths and host names, each with its local
    /// equivalent.
    substitutions: Vec<(String, String)>,
}

impl Container {
    /// Starts the process. Panics if the container sets a variable that `siltlog` does not read.
    fn start(&self, siltlog: &Siltlog) -> Process {
        let help =
            siltlog.run(&[if self.command.join(" ").contains("serve") { "serve" } else { "init" }, "--help"]).success();
        let mut command = siltlog.program(&self.command[0], &[]);
        command.args(&self.command[1..]);
        for (name, value) in &self.env {
            let is_aws =
                ["AWS_REGION", "AWS_ENDPOINT_URL_S3", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].contains(&&**name);
            assert!(
                is_aws || name.starts_with("POD_") || help.contains(&format!("[env: {name}")),
                "nothing reads {name}"
            );
            let value = self
                .substitutions
                .iter()
                .fold(value.clone(), |value, (original, local)| value.replace(original, local));
            let value = value.replace("$(POD_NAME)", &self.pod_name);
            command.env(name, value.replace("0.0.0.0", &self.host).replace("$(POD_IP)", &self.host));
        }
        Process::spawn(&mut command)
    }

    fn serve(&self, siltlog: &Siltlog) -> Process {
        let mut process = self.start(siltlog);
        process.wait_for("it listens", |process| process.stdout().contains("http listening on").then_some(()));
        process
    }

    /// Builds the first container of a pod spec, and writes the secrets that it mounts to local folders.
    fn from_pod(pod: &Value, name: &str, store: &Store, secrets: &BTreeMap<&str, Vec<(&str, Vec<u8>)>>) -> Self {
        let (spec, host) = (&pod["containers"][0], unused_host());
        let entry = if spec["command"].is_null() {
            vec!["siltlog"]
        } else {
            elements(&spec["command"]).iter().map(text).collect()
        };
        let command = entry.into_iter().chain(elements(&spec["args"]).iter().map(text)).map(str::to_owned).collect();
        let first = [0, 1].map(|at| text(&spec["env"][at]["name"]));
        assert_eq!(first, ["POD_IP", "POD_NAME"], "a variable can refer only to those before it");
        let env = elements(&spec["env"])
            .iter()
            .map(|variable| (text(&variable["name"]).into(), variable["value"].as_str().unwrap_or(&host).into()));
        let mount = |mount: &Value| {
            let volume = elements(&pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]).unwrap();
            let folder = store.scratch().join(&host).join(text(&mount["name"]));
            std::fs::create_dir_all(&folder).unwrap();
            for (name, bytes) in volume["secret"]["secretName"].as_str().into_iter().flat_map(|name| &secrets[name]) {
                std::fs::write(folder.join(name), bytes).unwrap();
            }
            (text(&mount["mountPath"]).to_owned(), folder.display().to_string())
        };
        let (env, substitutions) = (env.collect(), elements(&spec["volumeMounts"]).iter().map(mount).collect());
        Self { host, pod_name: format!("siltlog-{name}"), command, env, substitutions }
    }
}

/// Renders the chart with these extra values, and returns its Kubernetes objects.
fn render(siltlog: &Siltlog, values: &str) -> Vec<Value> {
    let chart = repository("infra/helm/siltlog");
    yaml(siltlog, &format!("helm template siltlog '{chart}' --namespace data --set '{VALUES},{values}'"))
}

fn find<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    let is_match = |object: &&Value| object["kind"] == kind && object["metadata"]["name"] == format!("siltlog-{name}");
    objects.iter().find(is_match).unwrap_or_else(|| panic!("there is no {kind} {name}"))
}

/// Returns the brokers' addresses in the Metadata response of the node at `address`.
fn advertised_brokers(address: &str) -> BTreeSet<String> {
    let brokers = Wire::connect(address).call(&wire::metadata("t"), 12).brokers;
    brokers.iter().map(|broker| format!("{}:{}", broker.host.as_str(), broker.port)).collect()
}

#[test]
fn the_charts_pods_form_a_cluster_and_keep_their_names_through_a_rollout() {
    if skipped_without(&[Tool::Helm, Tool::Minio, Tool::Python]) {
        return;
    }
    let _turn = heavy_test_lock();
    let store = Store::proxied();
    let siltlog = Siltlog::new(BINARY, &store).with_env("SILTLOG_STORE", "unset");
    let objects = render(&siltlog, &format!("auth=false,s3.endpoint=http://{}", store.s3_address().unwrap()));
    let secret = BASE64_STANDARD.decode(text(&find(&objects, "Secret", "peer")["data"]["secret"])).unwrap();
    let secrets = BTreeMap::from([("siltlog-peer", vec![("secret", secret)])]);
    let mut running = Vec::new();
    let [writer, reader] = ["writer", "reader"].map(|role| {
        let set = &find(&objects, "StatefulSet", role)["spec"];
        assert_eq!(set["serviceName"], "siltlog-nodes");
        let (pod, labels) = (&set["template"]["spec"], &set["template"]["metadata"]["labels"]);
        let selectors = [("Service", role), ("Service", "nodes"), ("PodDisruptionBudget", role)].map(|(kind, name)| {
            let selector = &find(&objects, kind, name)["spec"]["selector"];
            selector.get("matchLabels").unwrap_or(selector).as_object().unwrap()
        });
        assert!(selectors.into_iter().flatten().all(|(name, value)| labels[name] == *value));
        find(&objects, "ServiceAccount", text(&pod["serviceAccountName"]).strip_prefix("siltlog-").unwrap());

        let new_pod = |ordinal| Container::from_pod(pod, &format!("{role}-{ordinal}"), &store, &secrets);
        let mut pods = Vec::from_iter((0..set["replicas"].as_u64().unwrap() as usize).map(new_pod));
        let mut processes = Vec::from_iter(pods.iter().map(|pod| pod.serve(&siltlog)));
        // In a rollout each pod comes back under its name, at another address.
        for ordinal in (0..pods.len()).rev() {
            assert!(processes[ordinal].terminate().success());
            pods[ordinal] = new_pod(ordinal);
            processes[ordinal] = pods[ordinal].serve(&siltlog);
        }
        running.extend(processes);
        let port = |name: &Value| {
            &elements(&pod["containers"][0]["ports"]).iter().find(|port| port["name"] == *name).unwrap()["containerPort"]
        };
        let http = |name: &Value| Http::new(&format!("{}:{}", pods[0].host, port(name)));
        for probe in
            ["startupProbe", "livenessProbe", "readinessProbe"].map(|probe| &pod["containers"][0][probe]["httpGet"])
        {
            wait_until("the probe passes", || http(&probe["port"]).get(text(&probe["path"])).status == 200);
        }
        http(&"http".into()).with_header("host", &format!("siltlog-{role}.data.svc:8080")).get("/v1/topics").ok();
        let addresses = BTreeSet::from_iter(pods.iter().map(|pod| format!("{}:{}", pod.host, port(&"kafka".into()))));
        let names = [0, 1].map(|ordinal| format!("siltlog-{role}-{ordinal}.siltlog-nodes.data.svc.cluster.local:9092"));
        let names = BTreeSet::from(names);
        wait_until("each lists the pods of its role", || addresses.iter().all(|address| advertised_brokers(address) == names));
        (http(&"http".into()), text(&pod["containers"][0]["readinessProbe"]["httpGet"]["path"]))
    });

    // The pods' names resolve only in Kubernetes, so no Kafka client could follow them here.
    writer.0.post("/v1/topics/t/records", r#"{"value": "an order"}"#).ok();
    let job = &find(&objects, "CronJob", "compactor")["spec"]["jobTemplate"]["spec"]["template"]["spec"];
    Container::from_pod(job, "compactor", &store, &secrets).start(&siltlog).finish().success();
    assert!(!store.list("segments").is_empty());
    assert!(reader.0.get("/v1/topics/t/partitions/0/records").body.contains("an order"));

    store.proxy().inject(Faults { outage: true, ..Faults::default() });
    for (http, readiness) in [writer, reader] {
        assert_eq!(http.get(readiness).status, 200, "an outage would empty the Service");
    }
    store.proxy().clear_faults();
    assert!(running.iter_mut().all(|process| process.terminate().success()));
}

#[test]
fn the_charts_compactors_run_as_a_deployment_that_can_be_scaled_and_suspended() {
    if skipped_without(&[Tool::Helm, Tool::Minio, Tool::Python]) {
        return;
    }
    let store = Store::minio();
    let siltlog = Siltlog::new(BINARY, &store);
    let values = "auth=false,peerSecret=own,compactor.kind=Deployment,compactor.replicas=2,compactor.gcGrace=0s,\
        compactor.env.SILTLOG_COMPACT_INTERVAL=200ms";
    let objects = render(&siltlog, values);
    assert!(objects.iter().all(|object| object["kind"] != "CronJob"));
    let spec = &find(&objects, "Deployment", "compactor")["spec"];
    let (pod, labels) = (&spec["template"]["spec"], &spec["template"]["metadata"]["labels"]);
    assert!(spec["selector"]["matchLabels"].as_object().unwrap().iter().all(|(name, value)| labels[name] == *value));
    let secrets = BTreeMap::from([("own", vec![("secret", b"a secret of some length".to_vec())])]);
    let start = |ordinal| {
        let container = Container::from_pod(pod, &format!("compactor-{ordinal}"), &store, &secrets);
        let (process, http) = (container.serve(&siltlog), Http::new(&format!("{}:8080", container.host)));
        for probe in ["startupProbe", "livenessProbe"].map(|probe| &pod["containers"][0][probe]["httpGet"]) {
            wait_until("the probe passes", || http.get(text(&probe["path"])).status == 200);
        }
        process
    };
    let mut running = Vec::from_iter((0..spec["replicas"].as_u64().unwrap()).map(start));

    siltlog.run_with_input(&["produce", "t"], "an order\n").success();
    wait_until("the record is sealed", || parse(siltlog.run(&["inspect"]).success())["unsealed_extents"] == 0);
    assert!(running.len() == 2 && running.iter_mut().all(|process| process.terminate().success()));
    let suspended = render(&siltlog, &format!("{values},compactor.suspend=true"));
    assert_eq!(find(&suspended, "Deployment", "compactor")["spec"]["replicas"], 0);
}

#[test]
fn the_charts_mirror_logs_in_at_its_source_and_archives_the_chosen_topics() {
    if skipped_without(&[Tool::Helm, Tool::Minio, Tool::Python]) {
        return;
    }
    let (store, source_store) = (Store::minio(), Store::directory());
    let (siltlog, source) = (Siltlog::new(BINARY, &store), Siltlog::new(BINARY, &source_store));
    let script = "for topic in a1 a2 b c; do echo $topic | siltlog produce $topic; done
        siltlog topic alter b -c retention.ms=3600000 --yes; echo a-password | siltlog user add ann --admin";
    source.run_script(script).success();
    let source_node = source.serve(&["--auth"]);
    let values = "auth=false,peerSecret=own,mirror.topics={a.*,b},mirror.exclude={a2},mirror.config.retention\\.ms=-1,\
        mirror.interval=50ms,mirror.groups=false,mirror.acceptLoss=true,mirror.clientConfigSecret=kafka";
    let objects = render(&siltlog, &format!("{values},mirror.from={}", source_node.address()));
    let properties = "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\n\
        sasl.jaas.config=ScramLoginModule required username=ann password=a-password;";
    let secrets = BTreeMap::from([
        ("own", vec![("secret", b"a secret of some length".to_vec())]),
        ("kafka", vec![("client.properties", properties.into())]),
    ]);
    let pod = &find(&objects, "Deployment", "mirror")["spec"]["template"]["spec"];
    let mut process = Container::from_pod(pod, "mirror", &store, &secrets).serve(&siltlog);
    let has_copy = |topic: &str| siltlog.run(&["consume", topic]).stdout.trim() == topic;
    process.wait_for("both topics are copied", |_| (has_copy("a1") && has_copy("b")).then_some(()));
    assert!(process.terminate().success() && !has_copy("a2") && !has_copy("c"));
    assert_eq!(parse(siltlog.run(&["topic", "describe", "b", "--json"]).success())["config"]["retention.ms"], "-1");
}

#[test]
fn with_tls_a_pod_advertises_its_name_under_the_headless_service_and_asks_for_a_login() {
    if skipped_without(&[Tool::Helm, Tool::Minio, Tool::Python, Tool::Curl]) {
        return;
    }
    let (store, certificates) = (Store::minio(), Certificates::issue());
    let siltlog = Siltlog::new(BINARY, &store);
    let monitor = "podMonitor.enabled=true,podMonitor.loginSecret=login,podMonitor.labels.release=prometheus";
    let objects = render(&siltlog, &format!("{OPTIONAL_VALUES},{monitor},s3.instanceCredentials=true"));
    assert_eq!(find(&objects, "PodMonitor", "nodes")["spec"]["podMetricsEndpoints"][0]["scheme"], "https");
    let read = |name| std::fs::read(certificates.path(name)).unwrap();
    let secrets = BTreeMap::from([
        ("own", vec![("secret", b"a secret of some length".to_vec())]),
        ("tls", vec![("tls.crt", read("node.pem")), ("tls.key", read("node.key"))]),
    ]);
    let template = &find(&objects, "StatefulSet", "writer")["spec"]["template"]["spec"];
    let pod = Container::from_pod(template, "writer-0", &store, &secrets);
    let mut process = pod.serve(&siltlog);
    let name = "siltlog-writer-0.siltlog-nodes.data.svc.cluster.local:9092";
    wait_until("it is listed under its name", || siltlog.writers() == [name]);
    let status = |path: &str| {
        let route = format!("127.0.0.1:8080:{}:8080", pod.host);
        let options = ["--connect-to", &route, "--output", "/dev/null", "--write-out", "%{http_code}"];
        Process::run(certificates.curl().args(options).arg(format!("https://127.0.0.1:8080{path}")), []).stdout
    };
    assert_eq!([status("/healthz"), status("/v1/topics")], ["200", "401"]);
    assert!(process.terminate().success());
}

#[test]
fn the_chart_refuses_invalid_values_and_has_the_binarys_version() {
    if skipped_without(&[Tool::Helm]) {
        return;
    }
    let (store, chart) = (Store::directory(), repository("infra/helm/siltlog"));
    let template =
        |values: &str| Siltlog::new(BINARY, &store).run_script(&format!("helm template '{chart}' --set {values}"));
    template("image.repository=siltlog").assert_fails(1, "set store to s3://");
    template(&format!("{VALUES},writer.replica=3")).assert_fails(1, "replica");
    template(&format!("{VALUES},compactor.kind=DaemonSet")).assert_fails(1, "kind");
    template(&format!("{VALUES},mirror.interval=5s")).assert_fails(1, "without mirror.from");
    template(&format!("{VALUES},podMonitor.enabled=true")).assert_fails(1, "loginSecret");
    assert!(template(VALUES).success().contains(concat!("image: \"siltlog:", env!("CARGO_PKG_VERSION"), "\"")));
}

#[test]
#[ignore = "needs Kubernetes's API server"]
fn kubernetes_accepts_the_chart_and_an_upgrade_keeps_the_peer_secret() {
    if skipped_without(&[Tool::Helm, Tool::Kubernetes, Tool::Curl]) {
        return;
    }
    let _turn = heavy_test_lock();
    let (store, host) = (Store::directory(), unused_host());
    let siltlog = Siltlog::new(BINARY, &store);
    let spawn =
        |line: String| TerminateOnDrop(Process::spawn(&mut siltlog.program("sh", &["-c", &format!("exec {line}")])));
    let _etcd = spawn(format!(
        "etcd --listen-client-urls http://{host}:2379 --advertise-client-urls http://{host}:2379 --listen-peer-urls http://{host}:2380"
    ));
    let (tokens, key) = (store.scratch_file("tokens", "token,admin,1,system:masters"), "accounts.key");
    siltlog.run_script(&format!("openssl genrsa -out {key}")).success();
    let mut api = spawn(format!(
        "kube-apiserver --etcd-servers http://{host}:2379 --bind-address {host} --advertise-address {host} \
         --endpoint-reconciler-type none --cert-dir certificates --token-auth-file {tokens} --service-account-issuer local \
         --service-account-key-file {key} --service-account-signing-key-file {key} --service-cluster-ip-range 10.0.0.0/24"
    ));
    let login = format!(
        "kubectl config set-cluster c --server https://{host}:6443 --certificate-authority \"$PWD/certificates/apiserver.crt\"
        kubectl config set-credentials u --token token; kubectl config set-context x --cluster c --user u
        kubectl config use-context x; kubectl get --raw /readyz"
    );
    api.0.wait_for("it is ready", |_| siltlog.run_script(&login).status.success().then_some(()));
    let chart = repository("infra/helm/siltlog");
    let script = format!(
        "kubectl create namespace data; kubectl label namespace data pod-security.kubernetes.io/warn=restricted
        helm template siltlog '{chart}' -n data --set '{VALUES},{OPTIONAL_VALUES}' \\
          --set reader.cache.volume.hostPath=null,mirror.from=kafka:9092,mirror.clientConfigSecret=kafka |
            kubectl apply --dry-run=server --validate=strict --warnings-as-errors -f -
        secret() {{ kubectl -n data get secret siltlog-peer -o jsonpath='{{.data.secret}}'; }}
        helm install siltlog '{chart}' -n data --set {VALUES}; before=$(secret)
        helm upgrade siltlog '{chart}' -n data --reuse-values --set reader.replicas=5,compactor.kind=Deployment
        [[ -n $before && $before == \"$(secret)\" ]]"
    );
    siltlog.run_script(&script).success();
}

#[test]
fn the_compose_files_services_form_a_cluster_for_clients_on_the_host() {
    if skipped_without(&[Tool::Compose, Tool::Minio]) {
        return;
    }
    let _turn = heavy_test_lock();
    let store = Store::directory();
    let siltlog = Siltlog::new(BINARY, &store);
    let render = format!("docker-compose --file '{}' config --format json", repository("infra/compose.yaml"));
    let file = parse(siltlog.run_script(&render).success());
    let services = file["services"].as_object().unwrap();
    let hosts = BTreeMap::from_iter(services.keys().map(|name| (&**name, unused_host())));
    let container = |name: &str| {
        let (service, host) = (&services[name], hosts[name].clone());
        let words = elements(&service["command"]).iter().map(|word| text(word).replace("/data", "data"));
        let mut substitutions =
            Vec::from_iter(hosts.iter().map(|(name, host)| (format!("{name}:"), format!("{host}:"))));
        substitutions.extend(elements(&service["configs"]).iter().map(|config| {
            let contents = text(&file["configs"][text(&config["source"])]["content"]);
            (text(&config["target"]).to_owned(), store.scratch_file(&host, contents))
        }));
        let env =
            service["environment"].as_object().unwrap().iter().map(|(name, value)| (name.clone(), text(value).into()));
        Container {
            host,
            pod_name: String::new(),
            command: ["siltlog".into()].into_iter().chain(words).collect(),
            env: env.collect(),
            substitutions,
        }
    };

    let (minio, address) = (container("minio"), format!("{}:9000", hosts["minio"]));
    let mut command = siltlog.program("minio", &[]);
    command.args(&minio.command[1..]).args(["--address", &address]).envs(&minio.env).env("MINIO_BROWSER", "off");
    let mut minio = Process::spawn(&mut command);
    let is_up = || {
        Http::new(&address).try_send("GET", "/minio/health/cluster", "").is_ok_and(|response| response.status == 200)
    };
    minio.wait_for("MinIO is up", |_| std::net::TcpStream::connect(&address).ok().filter(|_| is_up()));
    container("init").start(&siltlog).finish().success();
    let names = ["writer-1", "writer-2", "reader-1", "reader-2", "compactor"];
    assert_eq!(services.len(), names.len() + 2);
    let own_cache = |name| siltlog.clone().with_env("HOME", &store.scratch().join(name).display().to_string());
    let _running = names.map(|name| container(name).serve(&own_cache(name)));

    for role in names[..4].chunks(2) {
        let kafka =
            |name: &&str| elements(&services[*name]["ports"]).iter().find(|port| port["target"] == 9092).unwrap();
        let published =
            BTreeSet::from_iter(role.iter().map(|name| format!("localhost:{}", text(&kafka(name)["published"]))));
        let inside = |name: &&str| format!("{}:9092", hosts[name]);
        wait_until("each lists the published ports", || {
            role.iter().all(|name| advertised_brokers(&inside(name)) == published)
        });
    }
    assert!(
        services.values().flat_map(|service| elements(&service["ports"])).all(|port| port["host_ip"] == "127.0.0.1")
    );
}
