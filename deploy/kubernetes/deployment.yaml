apiVersion: apps/v1
kind: Deployment
metadata:
  name: oncevm
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: oncevm
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: oncevm
    spec:
      automountServiceAccountToken: false
      # Above drain.delay_ms and drain.timeout_ms together.
      terminationGracePeriodSeconds: 170
      securityContext:
        runAsNonRoot: true
        # The ID of the group that owns /dev/kvm on your nodes.
        supplementalGroups: [993]
        # It forbids new namespaces, so the nodes' kernel must have Landlock.
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: oncevm
          image: oncevm:0.1.0
          ports:
            - name: http
              containerPort: 7878
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              memory: 4Gi
              # /dev/kvm, under the name that your cluster's device plugin gives it.
              devices.kubevirt.io/kvm: "1"
          # It answers at once, and is ready when its snapshots are made and its pools are full.
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
          volumeMounts:
            - name: configuration
              mountPath: /etc/oncevm
              readOnly: true
            - name: audit
              mountPath: /var/log/oncevm
      volumes:
        # kubectl create configmap oncevm --from-file deploy/oncevm.toml
        - name: configuration
          configMap:
            name: oncevm
        # It goes with the pod, so ship the log elsewhere.
        - name: audit
          emptyDir: {}
