# The Service that clients call. HAProxy sends a sandbox's requests to the executor that has it, and
# any other request to the least busy one that is ready.
apiVersion: v1
kind: Service
metadata:
  name: oncevm
spec:
  selector:
    app.kubernetes.io/name: oncevm-router
  ports:
    - name: http
      port: 7878
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: oncevm-router
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: oncevm-router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: oncevm-router
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 170
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: haproxy
          image: haproxy:3.0
          command: [sh, -c, '[ ! -e /tls/tls.crt ] || export TLS=yes; exec haproxy -W -db -f /router']
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: EXECUTORS
              value: oncevm-executors.$(NAMESPACE).svc.cluster.local:7878
          ports:
            - name: http
              containerPort: 7878
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          readinessProbe:
            httpGet:
              path: /readyz
              port: 7879
            periodSeconds: 2
          lifecycle:
            # Once the Service no longer sends it connections, it finishes those that it has.
            preStop:
              exec:
                command: [sh, -c, 'sleep 5; kill -USR1 1; while kill -0 1; do sleep 1; done']
          volumeMounts:
            - name: configuration
              mountPath: /router
              readOnly: true
            - name: tls
              mountPath: /tls
              readOnly: true
      volumes:
        - name: configuration
          configMap:
            name: oncevm-router
        - name: tls
          secret:
            secretName: oncevm-tls
            optional: true
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: oncevm-router
data:
  haproxy.cfg: |
    global
        maxconn 2000
        ssl-load-extra-del-ext

    resolvers cluster
        parse-resolv-conf
        timeout resolve 2s

    defaults
        mode http
        timeout connect 5s
        timeout client 60s
        # Longer than the queue, the compiler and the run together.
        timeout server 25m

    # It is ready even if no executor is, since one that drains still has its sandboxes.
    frontend probe
        bind :7879
        monitor-uri /readyz

    listen oncevm
        .if defined(TLS)
        bind :7878 ssl crt /tls/tls.crt
        default-server ssl verify required ca-file /tls/ca.crt verifyhost oncevm sni str(oncevm) no-check-ssl
        .else
        bind :7878
        .endif
        balance leastconn
        # Closing the connection is how a client cancels its run.
        option abortonclose

        # Only a request that reached no executor is sent again: code must not run twice.
        retries 3
        retry-on conn-failure
        option redispatch 1
        option http-server-close

        # A sandbox's id begins with its pod's name.
        force-persist if { path_beg /v1/sandboxes/ }
        use-server %[path,field(4,/),field(1,.)] if { path_beg /v1/sandboxes/ }

        # A new executor gets work only after cluster DNS's 30 seconds of caching, by when every
        # router can reach its sandboxes.
        option httpchk GET /readyz
        timeout check 10s
        default-server check inter 1s fall 1 rise 35 resolvers cluster init-addr none
        # As many as the autoscaler's maxReplicas.
        server oncevm-0 "oncevm-0.${EXECUTORS}"
        server oncevm-1 "oncevm-1.${EXECUTORS}"
        server oncevm-2 "oncevm-2.${EXECUTORS}"
        server oncevm-3 "oncevm-3.${EXECUTORS}"
        server oncevm-4 "oncevm-4.${EXECUTORS}"
        server oncevm-5 "oncevm-5.${EXECUTORS}"
        server oncevm-6 "oncevm-6.${EXECUTORS}"
        server oncevm-7 "oncevm-7.${EXECUTORS}"
        server oncevm-8 "oncevm-8.${EXECUTORS}"
        server oncevm-9 "oncevm-9.${EXECUTORS}"
        server oncevm-10 "oncevm-10.${EXECUTORS}"
        server oncevm-11 "oncevm-11.${EXECUTORS}"
        server oncevm-12 "oncevm-12.${EXECUTORS}"
        server oncevm-13 "oncevm-13.${EXECUTORS}"
        server oncevm-14 "oncevm-14.${EXECUTORS}"
        server oncevm-15 "oncevm-15.${EXECUTORS}"
        server oncevm-16 "oncevm-16.${EXECUTORS}"
        server oncevm-17 "oncevm-17.${EXECUTORS}"
        server oncevm-18 "oncevm-18.${EXECUTORS}"
        server oncevm-19 "oncevm-19.${EXECUTORS}"
