apiVersion: v1
kind: Service
metadata:
  name: oncevm
spec:
  selector:
    app.kubernetes.io/name: oncevm
  ports:
    - name: http
      port: 7878
      targetPort: http
