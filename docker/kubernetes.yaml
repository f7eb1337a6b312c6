# Penstock as a sidecar. It needs Kubernetes 1.30 or later, for native sidecars and `preStop.sleep`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: penstock
data:
  # The kubelet swaps this file within a minute or so of an edit, and Penstock reloads it.
  penstock.toml: |
    upstream = "http://127.0.0.1:8000"

    [client]
    trusted_proxies = ["10.0.0.0/8"]   # where your ingress runs

    [admin]
    listen = ":9090"

    # Each pod counts for itself. For one limit across replicas, set `redis` in [store].
    [rule.everyone]
    limit = "300/min"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: { app: app }
  template:
    metadata:
      labels: { app: app }
    spec:
      # A pod that is deleted gets requests until every proxy has heard. So the app sleeps for 10 s,
      # then finishes its work in up to 20 s. Only then is the sidecar stopped, and it drains for 8 s.
      terminationGracePeriodSeconds: 40
      securityContext:
        fsGroup: 65532
      initContainers:
        - name: penstock
          image: penstock   # built from docker/Dockerfile, and pushed where your cluster can pull it
          restartPolicy: Always
          ports:
            - { name: http, containerPort: 8080 }
            - { name: admin, containerPort: 9090 }
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # No subPath: a file mounted that way is never updated.
            - { name: config, mountPath: /etc/penstock, readOnly: true }
            - { name: state, mountPath: /var/lib/penstock }
      containers:
        - name: app
          image: your-app
          readinessProbe:
            tcpSocket: { port: 8000 }
          lifecycle:
            preStop:
              sleep: { seconds: 10 }
      volumes:
        - { name: config, configMap: { name: penstock } }
        - { name: state, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: app
spec:
  selector: { app: app }
  ports:
    - { name: http, port: 80, targetPort: 8080 }
