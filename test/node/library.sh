# A cluster whose apiservers are our image.

version=$(bin/kubeadm version -o short | tr -d v)
boot_both "$version"
for node in 1 2; do
	on $node mkdir -p /etc/kubernetes/spanner
	on $node cp -r deploy/kubeadm/patches /etc/kubernetes/patches
done

sed -e "s|projects/PROJECT/.*DATABASE|$SPANNERSTORE_DATABASE|" \
	-e "/^apiServer:/a \  extraEnvs: [{name: SPANNER_EMULATOR_HOST, value: '$SPANNER_EMULATOR_HOST'}]" deploy/kubeadm/config.yaml | configure "$version"
init
join --ignore-preflight-errors ExternalEtcdVersion
run_pods web
outage

# The next image is the same under another tag.
for node in 1 2; do
	image=$(on $node ctr --namespace k8s.io images list --quiet | grep spannerstore:latest)
	on $node ctr --namespace k8s.io images tag "$image" "${image%:*}:next" >/dev/null
	on $node sed -i s/spannerstore:latest/spannerstore:next/ /etc/kubernetes/patches/kube-apiserver+strategic.yaml
done
upgrade "$version"
eventually 60 expect 'spannerstore:next spannerstore:next' of_apiservers '.spec.containers[0].image'
reset
