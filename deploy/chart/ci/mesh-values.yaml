# A service mesh encrypts the traffic between pods.
tls:
  mode: mesh
flightdeck:
  podAnnotations: { linkerd.io/inject: enabled }
gateway:
  podAnnotations: { linkerd.io/inject: enabled }
