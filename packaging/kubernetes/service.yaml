# Headless, because each daemon has VMs of its own: a client names one, as ramet-0.ramet.
apiVersion: v1
kind: Service
metadata:
  name: ramet
  labels:
    app.kubernetes.io/name: ramet
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: ramet
  ports:
    - name: api
      port: 7000
    - name: ssh
      port: 2222
