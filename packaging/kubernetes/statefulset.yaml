apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ramet
  labels:
    app.kubernetes.io/name: ramet
spec:
  serviceName: ramet
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ramet
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ramet
    spec:
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      # On SIGTERM the daemon suspends every VM, so this must be long enough to write their memory.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # The group of /dev/kvm on the nodes (`stat -c %g /dev/kvm`), unless it is open to all there.
        # A daemon that may not open it ends with an error that has the number.
        supplementalGroups: []
        # Otherwise each start would make the sealed layers writable, and the keys readable, for the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: ramet
          image: ramet:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:7000
            - --ssh-listen=0.0.0.0:2222
            - --log-format=json
          ports:
            - name: api
              containerPort: 7000
            - name: ssh
              containerPort: 2222
          resources:
            requests:
              cpu: "2"
              memory: 8Gi
            limits:
              memory: 8Gi
              # /dev/kvm, from KubeVirt's device plugin. Without this line the VMs run in an emulated host.
              devices.kubevirt.io/kvm: "1"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # An emulated host on a busy node takes minutes to start.
          startupProbe:
            httpGet: &health
              scheme: HTTPS
              port: api
              path: /healthz
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: *health
            periodSeconds: 10
            timeoutSeconds: 10
          # A restart costs every VM its connections, so it takes five minutes of silence.
          livenessProbe:
            httpGet: *health
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 10
          volumeMounts:
            - name: data
              mountPath: /var/lib/ramet
            - name: temporary
              mountPath: /tmp
              subPath: tmp
            - name: temporary
              mountPath: /var/tmp
              subPath: var-tmp
      volumes:
        - name: temporary
          emptyDir: {}
  volumeClaimTemplates:
    # Its file system needs hard links and sparse files, as ext4 and XFS have.
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
