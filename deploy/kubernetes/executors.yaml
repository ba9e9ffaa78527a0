# Gives each executor a name in DNS, also while it starts or drains.
apiVersion: v1
kind: Service
metadata:
  name: oncevm-executors
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: oncevm
  ports:
    - name: http
      port: 7878
      targetPort: http
---
# A StatefulSet only for its pods' names, by which the router finds a sandbox. It has no storage.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: oncevm
spec:
  serviceName: oncevm-executors
  podManagementPolicy: Parallel
  # An update waits until the router has begun to use the last pod that it replaced.
  minReadySeconds: 40
  selector:
    matchLabels:
      app.kubernetes.io/name: oncevm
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
          args: [serve, --config, /etc/oncevm/oncevm.toml, --name, $(POD_NAME)]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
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
          # These two paths answer plain HTTP with [tls] too.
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
            - name: tls
              mountPath: /etc/oncevm-tls
              readOnly: true
            - name: audit
              mountPath: /var/log/oncevm
      volumes:
        # kubectl create configmap oncevm --from-file deploy/oncevm.toml
        - name: configuration
          configMap:
            name: oncevm
        - name: tls
          secret:
            secretName: oncevm-tls
            optional: true
        # It goes with the pod, so ship the log elsewhere.
        - name: audit
          emptyDir: {}
