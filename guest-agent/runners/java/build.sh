#!/bin/sh
# Builds the compiler and the runner into the image, and does what Debian's own scripts would.
set -eu
cd /usr/local/lib/oncevm
gson=/usr/share/java/gson.jar

for part in compiler runner; do
    javac -J-XX:TieredStopAtLevel=1 -Xlint:all -Werror -XDstringConcat=inline -cp $gson -d classes \
        --add-exports=java.base/jdk.internal.misc=ALL-UNNAMED \
        --add-exports=java.base/jdk.internal.vm.annotation=ALL-UNNAMED "$part"/*.java
    jar --create --no-compress --date=2024-01-01T00:00:00Z --file "$part.jar" -C classes .
    rm -r classes "$part"
done
java @compiler.options oncevm.compiler.Compiler Sample.java '' sample.jar

mkdir -p /etc/ssl/certs/java
find /usr/share/ca-certificates -name '*.crt' | sort | sed 's/^/+/' |
    java -jar /usr/share/ca-certificates-java/ca-certificates-java.jar >/dev/null
