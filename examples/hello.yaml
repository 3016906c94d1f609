# A web server behind a Service. scripts/run provides the image, so no registry is needed.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hello
spec:
  selector:
    matchLabels: {app: hello}
  template:
    metadata:
      labels: {app: hello}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: hello
          image: localhost/busybox:example
          imagePullPolicy: Never
          command:
            - sh
            - -c
            - echo "Hello from $(hostname)" | tee /tmp/index.html && exec httpd -f -p 8080 -h /tmp
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  selector: {app: hello}
  ports:
    - {port: 80, targetPort: http}
