#!/usr/bin/env bash
# An HTTPS server on port 8443 that refuses every admission review, and answers any GET with an empty object.
mkfifo /tmp/answers
answer() {
  local line length body uid
  while read -r _; do
    length=0
    while read -r line && [ "${#line}" -gt 1 ]; do
      if [[ ${line,,} =~ ^content-length:\ ([0-9]+) ]]; then length=${BASH_REMATCH[1]}; fi
    done
    body='{}'
    if [ "$length" -gt 0 ]; then
      read -r -N "$length" body
      uid=${body#*\"uid\":\"}
      body='{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":{"uid":"'${uid%%\"*}'",'
      body+='"allowed":false,"status":{"message":"the webhook says no"}}}'
    fi
    printf 'HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s' \
      "${#body}" "$body"
  done
}
exec 3<>/tmp/answers
openssl s_server -quiet -accept 8443 -cert /root/hook.crt -key /root/hook.key <&3 | answer >&3
