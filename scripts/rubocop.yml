# The Ruby runner's style. scripts/lint-ruby applies it.
AllCops:
  # The newest that Debian 12's RuboCop can parse.
  TargetRubyVersion: 3.1
  NewCops: disable
  SuggestExtensions: false

Layout/LineLength:
  Max: 100
Metrics:
  Enabled: false
Style/StringLiterals:
  EnforcedStyle: double_quotes
Style/StringLiteralsInInterpolation:
  EnforcedStyle: double_quotes

# The runner sees every way that a program ends, and a program may replace $stdout.
Lint/RescueException:
  Enabled: false
Style/GlobalStdStream:
  Enabled: false
# The long names need a library, which the program would see.
Style/SpecialGlobalVars:
  Enabled: false
