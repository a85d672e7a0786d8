# A stock cluster on two replicas of the endpoint, which then hosts a tenant through the Helm chart.

source test/node/chart.sh

boot_both 1.33.4

step "The replicas start, as services of the machines"
install_replicas
for node in 1 2; do
	on $node systemctl enable --now spannerstore
	eventually 30 on $node curl -fsS 127.0.0.1:2381/readyz
done

configure 1.33.4 <deploy/kubeadm/external-etcd.yaml
init
join
run_pods web
outage
upgrade 1.34.3
eventually 60 expect 'v1.34.3 v1.34.3' kubectl get nodes -o 'jsonpath={.items[*].status.nodeInfo.kubeletVersion}'
host_a_tenant
reset
