# frozen_string_literal: true

require "json"
require "socket"

# Calls the host functions that this run was granted.
module Oncevm
  # The call was refused, or the function failed.
  class CallError < StandardError; end

  # Calls the function with any JSON value, and returns its result.
  def self.call(name, arguments = nil)
    port = ENV.fetch("ONCEVM_GATEWAY", "").split(":").last
    raise CallError, "#{name}: this run has no grants" unless port
    raise CallError, "#{name.inspect} is not a function's name" unless name.match?(/\A[\w.-]+\z/)

    head, result = exchange(Integer(port), name, JSON.generate(arguments))
    raise CallError, "#{name}: #{result["error"]}" unless head.start_with?("HTTP/1.1 200")

    result
  end

  def self.exchange(port, name, body)
    TCPSocket.open("127.0.0.1", port) do |gateway|
      request = "POST /call/#{name} HTTP/1.1\r\nContent-Length: #{body.bytesize}\r\n\r\n"
      gateway.write(request + body)
      head, _, answer = gateway.read.partition("\r\n\r\n")
      [head, JSON.parse(answer.force_encoding(Encoding::UTF_8), max_nesting: false)]
    end
  rescue SystemCallError, JSON::ParserError
    raise CallError, "#{name}: the connection to the host broke"
  end
  private_class_method :exchange
end
