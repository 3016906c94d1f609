# The only template of the test application's chart.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: notes}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 1Mi}}
{{- range $name := list "web" "notes" }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ $name }}}
spec:
  selector: {matchLabels: {app: {{ $name }}}}
  template:
    metadata: {labels: {app: {{ $name }}}}
    spec:
      terminationGracePeriodSeconds: 1
      securityContext: {runAsUser: 1000}
      containers:
        - name: main
          image: {{ $.Values.image }}
          imagePullPolicy: Always
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
          {{- if eq $name "web" }}
          command: [sh, -c, "cd /tmp; echo {{ $.Values.greeting }} >index.html; httpd -f -p 8080 & trap exit TERM; wait"]
          resources: {requests: {cpu: 20m}}
      topologySpreadConstraints:
        - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: web}}}
          {{- else }}
          command: [sh, -c, "echo $HOSTNAME >>/data/notes; exec httpd -f -p 8080 -h /data"]
          volumeMounts: [{name: data, mountPath: /data}]
      nodeSelector: {kubernetes.io/hostname: second}
      volumes: [{name: data, persistentVolumeClaim: {claimName: notes}}]
          {{- end }}
---
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}}
spec: {selector: {app: {{ $name }}}, ports: [{port: 80, targetPort: 8080}]}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: web}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  maxReplicas: 3
  metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 100}}}]
---
apiVersion: v1
kind: Secret
metadata: {name: shop}
type: kubernetes.io/tls
data: {tls.crt: "{{ .Values.cert }}", tls.key: "{{ .Values.key }}"}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: shop}
spec:
  tls: [{hosts: [shop.test], secretName: shop}]
  rules:
    - host: shop.test
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}
          - {path: /notes, pathType: Exact, backend: {service: {name: notes, port: {number: 80}}}}
