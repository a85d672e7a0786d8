# KWOK's own stages start a pod with one write, and delete it with another. The first two stages
# here add the statuses and the Events that a kubelet writes too. A weight puts a stage before KWOK's.
apiVersion: kwok.x-k8s.io/v1alpha1
kind: Stage
metadata:
  name: pod-starting
spec:
  resourceRef: {apiGroup: v1, kind: Pod}
  weight: 1
  selector:
    matchExpressions:
      - {key: .metadata.deletionTimestamp, operator: DoesNotExist}
      - {key: .status.phase, operator: In, values: [Pending]}
      - {key: .status.startTime, operator: DoesNotExist}
  steps:
    - patch:
        subresource: status
        root: status
        type: strategic
        template: |
          startTime: {{ Now | Quote }}
          containerStatuses:
          {{ range .spec.containers }}
          - {name: {{ .name | Quote }}, image: {{ .image | Quote }}, ready: false, restartCount: 0, state: {waiting: {reason: ContainerCreating}}}
          {{ end }}
    - event: {type: Normal, reason: Pulled, message: The image was on this fake node already.}
    - event: {type: Normal, reason: Created, message: A fake container was created.}
    - event: {type: Normal, reason: Started, message: A fake container was started.}
---
apiVersion: kwok.x-k8s.io/v1alpha1
kind: Stage
metadata:
  name: pod-stopping
spec:
  resourceRef: {apiGroup: v1, kind: Pod}
  weight: 1
  selector:
    matchExpressions:
      - {key: .metadata.deletionTimestamp, operator: Exists}
      - {key: .status.phase, operator: In, values: [Running]}
  steps:
    - event: {type: Normal, reason: Killing, message: A fake container is being stopped.}
    - patch:
        subresource: status
        root: status
        type: strategic
        template: |
          phase: Succeeded
          conditions:
          - {type: Ready, status: "False", reason: PodCompleted, lastTransitionTime: {{ Now | Quote }}}
          - {type: ContainersReady, status: "False", reason: PodCompleted, lastTransitionTime: {{ Now | Quote }}}
          containerStatuses:
          {{ range .spec.containers }}
          - {name: {{ .name | Quote }}, image: {{ .image | Quote }}, ready: false, restartCount: 0, state: {terminated: {exitCode: 0, reason: Completed}}}
          {{ end }}
---
# KWOK ends a Job's pod at once. Whoever has it sleep or pause means to see it running.
apiVersion: kwok.x-k8s.io/v1alpha1
kind: Stage
metadata:
  name: pod-sleeping
spec:
  resourceRef: {apiGroup: v1, kind: Pod}
  weight: 1
  selector:
    matchExpressions:
      - {key: .metadata.deletionTimestamp, operator: DoesNotExist}
      - {key: .status.phase, operator: In, values: [Running]}
      - {key: ".metadata.ownerReferences.[].kind", operator: In, values: [Job]}
      - {key: '.spec.containers[0] | .command[0] == "sleep" or (.image | contains("/pause:"))', operator: In, values: ["true"]}
  delay: {durationMilliseconds: 300000}
  steps:
    - patch: {subresource: status, root: status, type: strategic, template: "phase: Succeeded"}
