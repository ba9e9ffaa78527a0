# CPU needs no metrics adapter. With one, oncevm_queued is the better signal.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: oncevm
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: StatefulSet
    name: oncevm
  minReplicas: 3
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 60
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: oncevm
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: oncevm
