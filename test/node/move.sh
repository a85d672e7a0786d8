# A stock cluster on kubeadm's stacked etcd, which moves to two replicas of the endpoint while it runs.

members=https://192.0.2.1:2379,https://192.0.2.2:2379
tls=(--cacert /etc/spannerstore/etcd/ca.crt --cert /etc/spannerstore/etcd/apiserver-etcd-client.crt --key /etc/spannerstore/etcd/apiserver-etcd-client.key)
control_plane='^kube-(apiserver|controller|scheduler)'

# refused REASON COMMAND... wants a command to fail, and to say why.
refused() {
	! "${@:2}" >/run/refusal 2>&1 || { echo "wanted a failure from: ${*:2}" >&2 && return 1; }
	cat /run/refusal
	grep -q "$1" /run/refusal
}

repoint() {
	step "The apiserver of node$1 goes through the replicas"
	on "$1" kubeadm upgrade node phase control-plane --patches /etc/kubernetes/patches >>"$LOGS/node$1-kubeadm.log" 2>&1
	eventually 120 on "$1" curl -fsS --cacert /etc/kubernetes/pki/ca.crt "https://node$1:6443/readyz"
}

# write_through NODE creates ConfigMaps through that node's apiserver and prints their names, until /run/enough exists or one fails.
write_through() {
	for ((count = 0; ; count++)); do
		kubectl --server "https://node$1:6443" create configmap "written-$1-$count" -o name
		[ ! -e /run/enough ] || return 0
	done
}

boot_both 1.33.4
for node in 1 2; do
	load_images $node "$PROGRAMS"/images/etcd*
	on $node mkdir -p /etc/kubernetes/patches
done
printf '%s\n' 'apiVersion: kubeadm.k8s.io/v1beta4' 'kind: ClusterConfiguration' | configure 1.33.4
init
join
run_pods web
expect 2 pgrep --count --exact etcd

step "The replicas start beside etcd, and pass calls on to it"
install_replicas
for node in 1 2; do
	on $node install -D -m 600 -t /etc/spannerstore/etcd /etc/kubernetes/pki/{etcd/ca.crt,apiserver-etcd-client.{crt,key}}
	on $node install -D -m 644 -t /etc/systemd/system/spannerstore.service.d deploy/systemd/from-etcd.conf
	on $node sed -i /^FLAGS=/d /etc/spannerstore/environment
	on $node tee -a /etc/spannerstore/environment >/dev/null <<-END
		FLAGS="--listen-client-urls=https://0.0.0.0:2479 --listen-metrics-urls=http://127.0.0.1:2481 \\
		  --from-etcd=$members \\
		  --cacert=/run/credentials/spannerstore.service/etcd-ca.crt \\
		  --cert=/run/credentials/spannerstore.service/etcd-client.crt \\
		  --key=/run/credentials/spannerstore.service/etcd-client.key"
	END
	on $node systemctl enable --now spannerstore
	eventually 30 on $node curl -fsS 127.0.0.1:2481/readyz
done

step "kubeadm learns of the external etcd"
sed -n '/^  external:/,$ { s/:2379/:2479/; s/^/    /p }' deploy/kubeadm/external-etcd.yaml | on 1 tee /run/external >/dev/null
on 1 env KUBE_EDITOR="sed -i -e '/^    etcd:/r /run/external' -e '/^      local:/,/dataDir:/d'" kubectl -n kube-system edit configmap kubeadm-config
repoint 1

step "The import follows etcd"
on 1 spannerstore import --from-etcd $members "${tls[@]}" --follow >"$LOGS/import.log" 2>&1 &
import=$!
eventually 120 grep -q '^following' "$LOGS/import.log"

step "No cutover while an apiserver goes straight to etcd"
refused 'reaches etcd without a replica' on 1 spannerstore cutover --from-etcd $members "${tls[@]}" --yes
repoint 2

step "The cutover, under a writer on each apiserver"
eventually 120 expect 6 pgrep --count "$control_plane"
before=$(pgrep "$control_plane")
writers=()
for node in 1 2; do
	write_through $node >"/run/written-$node" &
	writers+=($!)
	eventually 30 test -s "/run/written-$node"
done
on 1 spannerstore cutover --from-etcd $members "${tls[@]}" --yes
# A leader that could not renew its lease would have exited by then.
sleep 20
touch /run/enough
for writer in "${writers[@]}"; do wait "$writer"; done
echo "All $(cat /run/written-* | wc -l) writes succeeded."
expect "$before" pgrep "$control_plane"
eventually 30 test ! -e /proc/$import
wait $import
refused 'corrupt cluster' on 1 bin/etcdctl --endpoints $members "${tls[@]}" put /registry/late write

step "etcd goes, and the replicas start without it"
for node in 1 2; do on $node rm /etc/kubernetes/manifests/etcd.yaml; done
eventually 120 expect 0 pgrep --count --exact etcd
for node in 1 2; do
	on $node rm -r /var/lib/etcd /etc/kubernetes/pki/{etcd,apiserver-etcd-client.{crt,key}}
	on $node systemctl restart spannerstore
	eventually 30 on $node curl -fsS 127.0.0.1:2481/readyz
done
expect "$(sort /run/written-*)" sort <(kubectl get configmaps -o name | grep written-)
kubectl scale deployment web --replicas 3
eventually 180 expect 3 kubectl get deployment web -o 'jsonpath={.status.readyReplicas}'
check_pods web

upgrade 1.34.3
eventually 60 expect 'v1.34.3 v1.34.3' kubectl get nodes -o 'jsonpath={.items[*].status.nodeInfo.kubeletVersion}'
for node in 1 2; do on $node test ! -e /etc/kubernetes/manifests/etcd.yaml; done
expect '' kubectl -n kube-system get pods -l component=etcd -o name
