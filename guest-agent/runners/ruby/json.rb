# frozen_string_literal: true

module OncevmRunner
  # Reads JSON that the host has already checked.
  module Decoder
    TOKEN = /[\[\]{}]|"(?:[^"\\]++|\\.)*+"|[-+.\w]++/
    ESCAPE = /\\u(d[89ab]\h\h)\\u(d[c-f]\h\h)|\\u(\h{4})|\\(.)/i
    ESCAPES = { "b" => "\b", "f" => "\f", "n" => "\n", "r" => "\r", "t" => "\t" }.freeze
    WORDS = { "true" => true, "false" => false, "null" => nil }.freeze

    class << self
      def decode(text)
        open = [[]]
        text.force_encoding(Encoding::UTF_8).scan(TOKEN) do |token|
          case token
          when "[", "{" then open << []
          when "]" then open[-2] << open.pop
          when "}" then open[-2] << open.pop.each_slice(2).to_h
          else open.last << scalar(token)
          end
        end
        open.first.first
      end

      def scalar(token)
        return unescape(token[1..-2]) if token.start_with?('"')

        WORDS.fetch(token) { token.match?(/[.eE]/) ? token.to_f : token.to_i }
      end

      def unescape(text)
        return text unless text.include?("\\")

        text.gsub(ESCAPE) do
          high, low, unit, letter = Regexp.last_match.captures
          next ESCAPES.fetch(letter, letter) if letter

          code = unit&.hex || (0x10000 + ((high.hex - 0xd800) << 10) + low.hex - 0xdc00)
          [code.between?(0xd800, 0xdfff) ? 0xfffd : code].pack("U")
        end
      end
    end
  end

  # The forms that a function's result may have for values that JSON lacks.
  module Conversions
    # A program may use these names for classes of its own.
    TIME = Time
    RECORDS = [Struct, (Data if defined?(Data))].compact.freeze

    class << self
      # Returns a string, a hash, or nil for a value that has no form.
      def convert(value, kind)
        record = RECORDS.find { |base| kind <= base }
        return record.instance_method(:to_h).bind_call(value) if record
        return time(value) if kind <= TIME
        return date(value) if from_library?(kind, "Date", :ajd)

        value.to_s("F") if from_library?(kind, "BigDecimal", :precision_scale) && value.finite?
      end

      private

      def from_library?(kind, name, method)
        kind.method_defined?(method) && kind.ancestors.any? { |base| base.name == name }
      end

      # ISO 8601 has no seconds in an offset.
      def time(value)
        value = value.getutc unless (value.utc_offset % 60).zero?
        clock(value) + (value.utc? ? "Z" : value.strftime("%:z"))
      end

      def date(value)
        value.is_a?(::DateTime) ? clock(value) + value.strftime("%:z") : value.strftime("%F")
      end

      # With milliseconds, microseconds or nanoseconds, as far as they are needed.
      def clock(value) = value.strftime("%FT%T.%N").sub(/\.?(?:000)+\z/, "")
    end
  end

  # Writes JSON. It throws :invalid, with a reason, for a value that has no such form.
  module Encoder
    MAX_DEPTH = 128
    ESCAPED = /["\\\x00-\x1f]/
    ESCAPES = [*0..0x1f, 0x22, 0x5c].to_h { |code| [code.chr, format("\\u%04x", code)] }
                                    .merge('"' => '\"', "\\" => "\\\\", "\n" => '\n').freeze

    class << self
      def encode(value, conversions = nil, depth = 0)
        case value
        when nil then "null"
        when true, false, Integer then value.to_s
        when Float then value.finite? ? value.to_s : refuse(value)
        when String, Symbol then quote(value.to_s)
        when Array, Hash then container(value, conversions, depth + 1)
        else custom(value, conversions, depth)
        end
      end

      def container(items, conversions, depth)
        throw :invalid, "it has a cycle, or is more than #{MAX_DEPTH} deep" if depth > MAX_DEPTH
        if items.is_a?(Array)
          return "[#{items.map { |item| encode(item, conversions, depth) }.join(",")}]"
        end

        pairs = items.map do |name, item|
          "#{key(name, conversions)}:#{encode(item, conversions, depth)}"
        end
        "{#{pairs.join(",")}}"
      end

      def key(name, conversions)
        case name
        when String, Symbol, Integer, Float, true, false then quote(name.to_s)
        else
          text = conversions&.convert(name, class_of(name))
          text.is_a?(String) ? quote(text) : refuse("a key of class #{class_of(name)}")
        end
      end

      def quote(text)
        is_bytes = [Encoding::BINARY, Encoding::US_ASCII].include?(text.encoding)
        text = is_bytes ? text.dup.force_encoding("UTF-8") : text.encode("UTF-8")
        raise EncodingError unless text.valid_encoding?

        "\"#{text.gsub(ESCAPED, ESCAPES)}\""
      rescue EncodingError
        refuse("a string of invalid text")
      end

      # The json library gives every object a `to_json` that only quotes its `to_s`.
      def custom(value, conversions, depth)
        kind = class_of(value)
        has_own = kind.method_defined?(:to_json) &&
                  !Object.ancestors.include?(kind.instance_method(:to_json).owner)
        return value.to_json.to_s if has_own

        converted = conversions&.convert(value, kind)
        converted ? encode(converted, conversions, depth) : refuse("an object of class #{kind}")
      end

      def class_of(value) = Kernel.instance_method(:class).bind_call(value)

      def refuse(what) = throw(:invalid, "#{what} has no JSON form")
    end
  end
end
