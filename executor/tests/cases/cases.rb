# frozen_string_literal: true

# Ordinary code that has broken other sandboxes. The first argument chooses the case.

case ARGV[0]
when "alternate"
  20.times do
    $stdout.write("o" * 50_000)
    $stderr.write("e" * 50_000)
  end
when "write" then print "x" * Integer(ARGV[1])
when "sleep"
  puts "early"
  sleep 1000
when "coffee" then print "☕" * 100_000
when "bytes" then $stdout.write("a\xff\0b")
when "complain" then warn "warning"
when "count" then puts $stdin.read.length
when "background"
  spawn("sleep", "1000")
  puts "hi"
when "kill"
  Process.kill(15, Process.pid)
  sleep
when "exit" then exit 143
when "hog"
  puts "early"
  held = []
  loop { held << ("x" * 10_000_000) }
when "random" then puts rand
when "date" then puts Time.now.to_i
when "system"
  require "socket"
  TCPServer.open("localhost", 8000) { TCPSocket.new("localhost", 8000).close }
  File.write(File.expand_path("~/x"), "")
  File.write("/dev/stderr", File.read("/dev/stdin"))
  ENV["TZ"] = "Asia/Tokyo"
  puts Time.at(0).hour
end
